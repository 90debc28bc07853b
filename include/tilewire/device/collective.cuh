#pragma once

#include "tilewire/device/failure.cuh"
#include "tilewire/device/numeric.cuh"

namespace tilewire::device {

/// Tile collectives between the blocks of one id on every PE.
///
/// In each round every PE sends to every other and hears from every other. Nobody can start round
/// r + 2 before all have sent in r + 1, and so have finished reading r: two inboxes a sender are
/// enough, and nothing is ever cleared. Where a line lies depends only on the block's id and the
/// element's number, since the PEs compile separately and may choose different layouts.
template <int kPes, Scope kScope, u32 kBarrier, u32 kThreads>
class Collectives {
 public:
  TILEWIRE_DEVICE Collectives(char* scratch, const Symmetric<kPes>& peers, const Blocks& blocks)
      : scratch_(scratch), peers_(peers), blocks_(blocks) {}

  /// One thread waits until the slot's earlier blocks are done. Returns what `round` must be set
  /// to.
  TILEWIRE_DEVICE u32 claim(const Site& site) const {
    const u32 turn = blocks_.linear / kCollectiveSlots;
    Patience patience;
    while (load<Order::acquire, Scope::device>(&header()->turn) != turn) {
      if (!patience.is_over(site.world)) continue;
      fail(site, FailureKind::collective_timeout, site.world.my_pe);
      break;
    }
    return load<Order::relaxed, Scope::device>(&header()->round);
  }

  /// The slot's last block leaves it ready for the next launch.
  TILEWIRE_DEVICE void release(u32 thread) const {
    sync_threads(kBarrier, kThreads);
    if (thread != 0) return;
    const u32 block = blocks_.linear;
    store<Order::relaxed, Scope::device>(&header()->round, round);
    store<Order::release, Scope::device>(&header()->turn, block + kCollectiveSlots < blocks_.count()
                                                              ? block / kCollectiveSlots + 1
                                                              : 0);
  }

  /// `element(r)` is the number of `x[r]` among the tile's `kSize`. Of the threads that hold
  /// copies, one `owns` them. The PEs' values are combined in order, so all get the same bits.
  template <u32 kSize, int kRegisters, class T, class Element, class Combine>
  TILEWIRE_DEVICE void all_reduce(const Site& site, u32 signature, u32 thread, bool owns, T* result,
                                  const T* x, Element element, Combine combine) {
    using Wide = Choose<Half<T>, float, T>;
    constexpr u32 kWords = sizeof(T) == 8 ? 2 : 1;
    constexpr u32 kPerRound = kRoundWords / kWords;
    constexpr u32 kRounds = (kSize + kPerRound - 1) / kPerRound;
    constexpr bool kUnrolls = kRounds * kRegisters <= 256;
    const i32 me = site.world.my_pe;
    // Loops that stay rolled put their array in local memory, which must not be the caller's.
    T tile[kRegisters];
#pragma unroll(kRegisters <= 256 ? kRegisters : 1)
    for (int r = 0; r < kRegisters; ++r) tile[r] = x[r];
#pragma unroll(kUnrolls ? kRounds : 1)
    for (u32 part = 0; part < kRounds; ++part) {
      sync_threads(kBarrier, kThreads);
      ++round;
      for (i32 pe = thread; pe < kPes; pe += kThreads) send(&inbox(me, pe)->signature, signature);
#pragma unroll(kUnrolls ? kRegisters : 1)
      for (int r = 0; r < kRegisters; ++r) {
        if (!owns || element(r) / kPerRound != part) continue;
        const auto bits = pack(tile, r);
#pragma unroll
        for (i32 pe = 0; pe < kPes; ++pe) {
          for (u32 w = 0; w < kWords; ++w)
            send(&inbox(me, pe)->lines[element(r) % kPerRound * kWords + w], bits.words[w]);
        }
      }
      for (i32 pe = thread; pe < kPes; pe += kThreads) check_signature(site, pe, signature);
#pragma unroll(kUnrolls ? kRegisters : 1)
      for (int r = 0; r < kRegisters; ++r) {
        if (element(r) / kPerRound != part) continue;
        Bits<sizeof(T)> values[kPes];
        receive(site, element(r) % kPerRound * kWords, values);
        Wide total{};
#pragma unroll
        for (i32 pe = 0; pe < kPes; ++pe) {
          T value;
          unpack(&value, 0, values[pe]);
          total = pe == 0 ? convert<Wide>(value) : combine(total, convert<Wide>(value));
        }
        tile[r] = convert<T>(total);
      }
    }
#pragma unroll(kRegisters <= 256 ? kRegisters : 1)
    for (int r = 0; r < kRegisters; ++r) result[r] = tile[r];
  }

  u32 round = 0;

 private:
  TILEWIRE_DEVICE SlotHeader* header() const {
    constexpr u64 kSlotBytes = sizeof(SlotHeader) + 2 * kPes * sizeof(Inbox);
    return reinterpret_cast<SlotHeader*>(scratch_ + static_cast<u32>(blocks_.linear) %
                                                        kCollectiveSlots * kSlotBytes);
  }

  /// Our own inbox for what `from` sends in this round.
  TILEWIRE_DEVICE Inbox* inbox(i32 from) const {
    return reinterpret_cast<Inbox*>(header() + 1) + (round % 2 * kPes + from);
  }

  TILEWIRE_DEVICE Inbox* inbox(i32 from, i32 to) const {
    return reinterpret_cast<Inbox*>(reinterpret_cast<char*>(inbox(from)) + peers_.peer_offsets[to]);
  }

  TILEWIRE_DEVICE void send(u64* line, u32 word) const {
    store<Order::relaxed, kScope>(line, static_cast<u64>(round) << 32 | word);
  }

  TILEWIRE_DEVICE bool arrived(const u64* line, u32& word) const {
    const u64 seen = load<Order::relaxed, kScope>(line);
    word = static_cast<u32>(seen);
    return seen >> 32 == round;
  }

  TILEWIRE_DEVICE void check_signature(const Site& site, i32 pe, u32 ours) const {
    u32 theirs;
    for (Patience patience; !arrived(&inbox(pe)->signature, theirs);) {
      if (patience.is_over(site.world)) return fail(site, FailureKind::collective_timeout, pe);
    }
    if (theirs != ours) fail(site, FailureKind::collective_mismatch, pe, 0, ours, theirs);
  }

  /// Polls all the PEs' lines together, so that their latencies overlap.
  template <int kBytes>
  TILEWIRE_DEVICE void receive(const Site& site, u32 line, Bits<kBytes> (&values)[kPes]) const {
    for (Patience patience;;) {
      i32 late = -1;
#pragma unroll
      for (i32 pe = 0; pe < kPes; ++pe) {
        for (int w = 0; w * 4 < kBytes; ++w)
          late = arrived(&inbox(pe)->lines[line + w], values[pe].words[w]) ? late : pe;
      }
      if (late < 0) return;
      if (patience.is_over(site.world)) return fail(site, FailureKind::collective_timeout, late);
    }
  }

  char* scratch_;
  const Symmetric<kPes>& peers_;
  const Blocks& blocks_;
};

}  // namespace tilewire::device
