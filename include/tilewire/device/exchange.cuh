#pragma once

#include "tilewire/device/multimem_ptx.cuh"
#include "tilewire/device/reduction.cuh"
#include "tilewire/device/symmetric.cuh"

/// The low-latency all-to-all, between the blocks of one id on the members of a team.
namespace tilewire::device {

/// How a vector of up to 16 bytes tells its receiver that it has arrived.
enum class Wire {
  /// Every 32 bits travel in one atomic word with the round's number. Half the bytes are flags.
  flagged,
  /// A word has arrived when it is not zero, and the receiver swaps the zero back. Words travel
  /// masked, and one that would then be 0 or 1 travels as 1, with a flagged line to say which.
  lamport,
  /// It does not: `publish` releases all of a round's vectors at once.
  plain,
};

/// Any pattern is right. This one is unlikely in data, so the Lamport wire's detour is rare.
enum : u64 { kLamportMask = 0x7ff5'7fa3'ffc9'7f9b };

/// A block's turn in a slot of a team's scratch.
struct Slot {
  /// The rounds count from 1 to 2^32 - 1, and then from 2, which keeps them odd and even in turn.
  enum : u32 { kLastEvenRound = 0xfffffffe, kRoundAfterWrap = 2 };

  /// Every thread calls this. It waits for the earlier blocks of the launch that share the slot.
  template <int kMembers>
  TILEWIRE_DEVICE void claim(const Site& site, const Team<kMembers>& team, u32 block,
                             u32 block_count) {
    const u32 turn = block < team.slots ? 0 : block / team.slots;
    start = team.scratch + (block - turn * team.slots) * slot_bytes(kMembers);
    next_turn = block_count - block > team.slots ? turn + 1 : 0;
    blocks = block_count;
    u32 holder = 0;
    for (Patience patience;;) {
      const u64 header = load_ordered<8, Order::acquire, Scope::device>(start);
      round = static_cast<u32>(header);
      if (header >> 32 == turn) return;
      if (header >> 32 != holder) patience = {};
      holder = static_cast<u32>(header >> 32);
      // If the holder is stuck, its own timeout says more, and should come first.
      if (patience.is_over(site.world, 2))
        return fail(site, FailureKind::slot_timeout, -1, block - (turn - holder) * team.slots);
    }
  }

  /// The slot's last block leaves it ready for the next launch, which needs no fence to see that.
  template <class Threads>
  TILEWIRE_DEVICE void release() {
    Threads::sync();
    if (Threads::thread() == 0 && start != nullptr) {
      if (next_turn != 0) fence<Scope::device>();
      store_ordered<8, Order::relaxed, Scope::device>(start, u64{next_turn} << 32 | round);
    }
    start = nullptr;
  }

  char* start = nullptr;
  u32 round = 0;
  u32 next_turn = 0;
  u32 blocks = 0;
};

/// One round, in which vectors go to numbered places in the members' inboxes. Each place has one
/// sender, and every vector that is sent must be received once.
///
/// Whatever else it sends, every member tells every other its `Call`, and hears theirs before the
/// round is over. Nobody can start round r + 2 before all have spoken in r + 1, and so have
/// finished reading r: two inboxes are enough. A call that differs fails at once.
template <int kMembers, class Threads, Fabric kFabric = Fabric::peers>
class Exchange {
 public:
  static_assert(kMembers <= kMostMembers);

  /// The slot's current round.
  TILEWIRE_DEVICE Exchange(const Site& site, const Team<kMembers>& team, const Slot& slot,
                           Call call)
      : site_(site),
        team_(team),
        round_(slot.round),
        inbox_(inbox_of(slot, round_)),
        call_{call.what | u64{slot.blocks} << Call::kBlocksBit, call.shape},
        unheard_(Threads::thread()) {}

  /// Starts the next round. `announce` or `publish` must follow.
  TILEWIRE_DEVICE static Exchange begin(const Site& site, const Team<kMembers>& team, Slot& slot,
                                        Call call = {static_cast<u64>(Collective::exchange)}) {
    Threads::sync();
    if (++slot.round - Slot::kLastEvenRound <= 2) wrap(slot);
    return {site, team, slot, call};
  }

  /// Tells every member the call. With `Order::release`, whoever acquires that sees all that the
  /// group did before `begin`.
  template <Order kOrder = Order::relaxed>
  TILEWIRE_DEVICE void announce() const {
    if (Threads::thread() >= kMembers || failed()) return;
    Line* line = call_line(team_.rank);
    if (multicasts()) {
      if (Threads::thread() == 0) store_to_all<kOrder>(line, stamped_call());
      return;
    }
    for (u32 member = Threads::thread(); member < kMembers; member += Threads::kSize)
      store_line<kOrder, scope_of(kFabric)>(on(member, line), stamped_call());
  }

  /// Hears whichever members are still to be heard. Every thread ends a round with this.
  template <Order kOrder = Order::relaxed>
  TILEWIRE_DEVICE void finish() {
    if (unheard_ < kMembers) poll<kOrder>([] { return true; });
  }

  /// In place of `announce` and `finish`, between sending and receiving on the plain wire.
  TILEWIRE_DEVICE void publish() {
    Threads::sync();
    if (multicasts() && Threads::thread() == 0) fence_aliases();
    announce<Order::release>();
    finish<Order::acquire>();
    Threads::sync();
  }

  template <Wire kWire = Wire::flagged, int kBytes>
  TILEWIRE_DEVICE void send(i32 member, u32 place, const Bits<kBytes>& vector) const {
    encode<kWire>(place, vector, [&](Line* line, const Line& content) {
      if constexpr (kWire == Wire::plain) {
        store_global(on(member, line), bit_cast<Bits<16>>(content));
      } else {
        store_line<Order::relaxed, scope_of(kFabric)>(on(member, line), content);
      }
    });
  }

  /// Whether `broadcast` is one multimem store, and so reaches the sender, wanted or not.
  template <Wire kWire>
  TILEWIRE_DEVICE bool echoes() const {
    return kWire != Wire::lamport && multicasts();
  }

  template <Wire kWire = Wire::flagged, int kBytes>
  TILEWIRE_DEVICE void broadcast(u32 place, const Bits<kBytes>& vector, bool to_self = true) const {
    if (echoes<kWire>()) {
      return encode<kWire>(place, vector, [&](Line* line, const Line& content) {
        store_to_all<Order::relaxed>(line, content);
      });
    }
#pragma unroll(kMembers <= 8 ? kMembers : 1)
    for (i32 member = 0; member < kMembers; ++member) {
      if (to_self || member != team_.rank) send<kWire>(member, place, vector);
    }
  }

  /// Polls `place_of(i)` for each `vectors[i]`, all together, so that their latencies overlap. A
  /// negative place is left out. Lanes of a warp that have nothing to receive should call it too:
  /// each listens for a member's call meanwhile.
  template <Wire kWire = Wire::flagged, int kBytes, int kCount, class PlaceOf>
  TILEWIRE_DEVICE void receive(Bits<kBytes> (&vectors)[kCount], PlaceOf place_of) {
    if constexpr (kWire == Wire::flagged) {
      poll<Order::relaxed>([&] { return try_flagged(vectors, place_of); });
    } else if constexpr (kWire == Wire::lamport) {
      receive_lamport(vectors, place_of);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (place_of(i) >= 0) vectors[i] = load_global<16>(plain_line(place_of(i)));
      }
    }
  }

  template <int kBytes, Wire kWire = Wire::flagged>
  TILEWIRE_DEVICE Bits<kBytes> receive(i32 place) {
    Bits<kBytes> vector[1] = {};
    receive<kWire>(vector, [&](int) { return place; });
    return vector[0];
  }

  /// Combines the vectors at `place + member * stride`, in the members' order.
  template <Reduction kHow, class T, int kBytes, Wire kWire = Wire::flagged>
  TILEWIRE_DEVICE Bits<kBytes> receive_and_reduce(i32 place, i32 stride) {
    constexpr int kTogether = kMembers < 8 ? kMembers : 8;
    Total<kHow, T, kBytes> total;
#pragma unroll 1
    for (int first = 0; first < kMembers; first += kTogether) {
      Bits<kBytes> vectors[kTogether] = {};
      receive<kWire>(vectors, [&](int i) {
        return place >= 0 && first + i < kMembers ? place + (first + i) * stride : -1;
      });
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        if (first + i < kMembers) total.take(first + i == 0, vectors[i]);
      }
    }
    return total.bits();
  }

 private:
  TILEWIRE_DEVICE static Line* inbox_of(const Slot& slot, u32 round) {
    return reinterpret_cast<Line*>(slot.start + kSlotHeaderBytes) +
           round % 2 * inbox_lines(kMembers);
  }

  /// A flagged line that no round has overwritten would pass for new 2^32 rounds later. So the last
  /// two rounds before the wrap each clear the inbox that rests, before they let anyone go on to
  /// it. The round after them only needs the fence.
  TILEWIRE_DEVICE static void wrap(Slot& slot) {
    if (slot.round == 0) slot.round = Slot::kRoundAfterWrap;
    Line* resting = inbox_of(slot, slot.round + 1);
#pragma unroll 1
    for (u32 i = Threads::thread(); i < 2 * kFlaggedPlaces; i += Threads::kSize)
      store_global(resting + i, Bits<16>{});
    fence<scope_of(kFabric)>();
    Threads::sync();
  }

  TILEWIRE_DEVICE Line* flagged_line(u32 place, int half = 0) const {
    return inbox_ + place + half * kFlaggedPlaces;
  }
  TILEWIRE_DEVICE Line* lamport_line(u32 place) const {
    return inbox_ + 2 * kFlaggedPlaces + place;
  }
  TILEWIRE_DEVICE Line* plain_line(u32 place) const { return lamport_line(kLamportPlaces) + place; }
  TILEWIRE_DEVICE Line* call_line(u32 member) const {
    return inbox_ + inbox_lines(kMembers) - kMembers + member;
  }

  TILEWIRE_DEVICE Line* on(i32 member, Line* line) const {
    return displaced(line, team_.scratch_copies.offsets[member]);
  }

  TILEWIRE_DEVICE bool multicasts() const {
    return kFabric == Fabric::switched && team_.scratch_copies.multicast_offset != kAbsent;
  }

  template <Order kOrder>
  TILEWIRE_DEVICE void store_to_all(Line* line, const Line& content) const {
    if constexpr (kFabric == Fabric::switched) {
      multimem_store<kOrder>(displaced(line, team_.scratch_copies.multicast_offset),
                             bit_cast<Bits<16>>(content));
    }
  }

  TILEWIRE_DEVICE Line flagged(u32 low, u32 high) const {
    return {{u64{round_} << 32 | low, u64{round_} << 32 | high}};
  }

  TILEWIRE_DEVICE bool is_new(const Line& line) const {
    return (line.words[0] >> 32 == round_) & (line.words[1] >> 32 == round_);
  }

  /// Calls `write(line, content)` for each line of this PE's inbox that stands for the vector.
  template <Wire kWire, int kBytes, class Write>
  TILEWIRE_DEVICE void encode(u32 place, const Bits<kBytes>& vector, Write write) const {
    static_assert(kWire == Wire::flagged || kBytes == 16);
    const u32* words = vector.words;
    if constexpr (kWire == Wire::flagged) {
      write(flagged_line(place), flagged(words[0], words[kBytes > 4 ? 1 : 0]));
      if constexpr (kBytes > 8) write(flagged_line(place, 1), flagged(words[2], words[3]));
    } else if constexpr (kWire == Wire::lamport) {
      Line line = bit_cast<Line>(vector);
      for (u64& word : line.words) word ^= kLamportMask;
      if (line.words[0] <= 1 || line.words[1] <= 1) {
        write(flagged_line(place), flagged(line.words[0] & 1, line.words[1] & 1));
        for (u64& word : line.words) word = word == 0 ? 1 : word;
      }
      write(lamport_line(place), line);
    } else {
      write(plain_line(place), bit_cast<Line>(vector));
    }
  }

  template <int kBytes, int kCount, class PlaceOf>
  TILEWIRE_DEVICE bool try_flagged(Bits<kBytes> (&vectors)[kCount], PlaceOf place_of) const {
    constexpr int kLines = kBytes > 8 ? 2 : 1;
    Line lines[kCount * kLines];
#pragma unroll
    for (int i = 0; i < kCount * kLines; ++i) {
      const i32 place = place_of(i / kLines);
      lines[i] = place < 0 ? flagged(0, 0) : load_relaxed(flagged_line(place, i % kLines));
    }
    bool complete = true;
#pragma unroll
    for (int i = 0; i < kCount * kLines; ++i) {
      complete &= is_new(lines[i]);
      u32* words = vectors[i / kLines].words + i % kLines * 2;
      words[0] = static_cast<u32>(lines[i].words[0]);
      if constexpr (kBytes > 4) words[1] = static_cast<u32>(lines[i].words[1]);
    }
    return complete;
  }

  /// Taking a word and clearing it are one atomic step, so the clearing needs no fence to precede
  /// the word of two rounds later.
  template <int kCount, class PlaceOf>
  TILEWIRE_DEVICE void receive_lamport(Bits<16> (&vectors)[kCount], PlaceOf place_of) {
    static_assert(kCount <= 32);
    Line lines[kCount] = {};
    u32 missing = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) missing |= place_of(i) >= 0 ? 1U << i : 0;
    poll<Order::relaxed>([&] {
      Line taken[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        taken[i] = (missing >> i & 1) != 0 ? take_line<scope_of(kFabric)>(lamport_line(place_of(i)))
                                           : Line{};
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        u64(&words)[2] = lines[i].words;
        words[0] |= taken[i].words[0];
        words[1] |= taken[i].words[1];
        if (words[0] > 1 && words[1] > 1) {
          missing &= ~(1U << i);
        } else if ((missing >> i & 1) != 0 && words[0] != 0 && words[1] != 0) {
          const Line bits = load_relaxed(flagged_line(place_of(i)));
          if (!is_new(bits)) continue;
          for (int w = 0; w < 2; ++w) words[w] = words[w] == 1 ? bits.words[w] & 1 : words[w];
          missing &= ~(1U << i);
        }
      }
      return missing == 0;
    });
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      for (u64& word : lines[i].words) word ^= kLamportMask;
      vectors[i] = bit_cast<Bits<16>>(lines[i]);
    }
  }

  TILEWIRE_DEVICE static Line load_relaxed(const Line* line) {
    return load_line<Order::relaxed, scope_of(kFabric)>(line);
  }

  /// Every round rewrites these lines, so the low bits of its number are flag enough.
  TILEWIRE_DEVICE Line stamped_call() const {
    const u64 stamp = u64{round_} << Call::kBits;
    return {{stamp | call_.what, stamp | call_.shape}};
  }

  TILEWIRE_DEVICE bool is_new_call(const Line& line) const {
    const Line ours = stamped_call();
    return ((line.words[0] ^ ours.words[0]) | (line.words[1] ^ ours.words[1])) >> Call::kBits == 0;
  }

  /// Repeats `attempt` until it succeeds and this thread has heard its members. Their calls are
  /// polled along with the data, so hearing them takes no time of its own.
  template <Order kOrder, class Attempt>
  TILEWIRE_DEVICE void poll(Attempt attempt) {
    const Line ours = stamped_call();
    Line heard;
    for (Patience patience;;) {
      heard =
          unheard_ < kMembers ? load_line<kOrder, scope_of(kFabric)>(call_line(unheard_)) : ours;
      const bool complete = attempt();
      if (heard.words[0] == ours.words[0] && heard.words[1] == ours.words[1]) {
        unheard_ = unheard_ + Threads::kSize < kMembers ? unheard_ + Threads::kSize : kMembers;
        if (complete && unheard_ >= kMembers) return;
      } else if (is_new_call(heard)) {
        break;
      }
      if (patience.is_over(site_.world)) break;
    }
    report();
  }

  /// Names the first member whose call differs, or else the first that is silent.
  TILEWIRE_DEVICE void report() {
    constexpr u64 kUnstamped = (u64{1} << Call::kBits) - 1;
    unheard_ = kMembers;
    if (failed()) return;
    const Line ours = stamped_call();
    FailureKind kind = FailureKind::collective_timeout;
    i32 culprit = team_.rank;
    Line theirs{};
#pragma unroll 1
    for (i32 member = kMembers - 1; member >= 0; --member) {
      const Line heard = load_relaxed(call_line(member));
      if (heard.words[0] == ours.words[0] && heard.words[1] == ours.words[1]) continue;
      if (is_new_call(heard)) {
        kind = FailureKind::collective_mismatch;
      } else if (kind == FailureKind::collective_mismatch) {
        continue;
      }
      culprit = member;
      theirs = heard;
    }
    record_failure(site_, kind, [&](Failure& failure) {
      failure.other_pe = pe_of(team_, culprit);
      failure.ours = call_;
      failure.theirs = {theirs.words[0] & kUnstamped, theirs.words[1] & kUnstamped};
    });
  }

  Site site_;
  const Team<kMembers>& team_;
  u32 round_;
  Line* inbox_;
  Call call_;
  u32 unheard_;  // the next member that this thread listens for
};

}  // namespace tilewire::device
