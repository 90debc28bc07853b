#pragma once

#include "tilewire/device/array.cuh"
#include "tilewire/device/ptx/thread.cuh"

/// Between PEs that share a GPU, bytes land at once. To emulate a link, a put only moves its PE's
/// clock on, a signal leaves word of when it will arrive, and whoever sees the flag lingers until
/// then. One thread makes each call.
namespace tilewire::device {

template <int kPes>
class LinkEmulator {
 public:
  TILEWIRE_DEVICE explicit LinkEmulator(const EmulatedLink<kPes>& link) : link_(link) {}

  /// Queues bytes behind this PE's earlier ones. It waits for nothing.
  TILEWIRE_DEVICE void send(i64 bytes) const {
    if (bytes > 0) occupy(&link_.clocks->sent, bytes);
  }

  /// Returns once bytes of `array` that this PE asks for now would have come. They queue behind
  /// what their owner sends.
  template <class Source>
  TILEWIRE_DEVICE void fetch(const Source& array, i64 bytes) const {
    if (bytes <= 0) return;
    u64 done = occupy(&link_.clocks->fetched, bytes);
#pragma unroll 1
    for (int pe = 0; pe < kPes; ++pe) {
      if (array.displacement == 0 || array.peer_offsets[pe] != array.displacement) continue;
      const u64 sent = occupy(&clocks_of(pe)->sent, bytes);
      done = sent > done ? sent : done;
    }
    linger(done + link_.latency_ns);
  }

  /// Returns once all that this PE has sent would have arrived.
  TILEWIRE_DEVICE void drain() const { linger(read(&link_.clocks->sent) + link_.latency_ns); }

  /// Before a signal to `flag`, of the array `flags`; with `kToAll`, to each of its copies.
  template <bool kToAll, class Flags>
  TILEWIRE_DEVICE void stamp(const Flags& flags, const void* flag) const {
    if (!kToAll && flags.displacement == 0) return;
    const u64 now = now_ns();
    const u64 sent = read(&link_.clocks->sent);
#pragma unroll 1
    for (int pe = 0; pe < kPes; ++pe) {
      const i64 offset = flags.peer_offsets[pe];
      if (offset == 0 || offset == kAbsent || (!kToAll && offset != flags.displacement)) continue;
      raise(stamp_of(clocks_of(pe), static_cast<const char*>(flag) - flags.displacement + offset),
            (sent > now ? sent : now) + link_.latency_ns);
    }
  }

  /// These two are for a flag of this PE that has been seen to pass.
  TILEWIRE_DEVICE void await_arrival(const void* flag) const {
    linger(read(stamp_of(link_.clocks, flag)));
  }
  TILEWIRE_DEVICE bool has_arrived(const void* flag) const {
    return read(stamp_of(link_.clocks, flag)) <= now_ns();
  }

 private:
  /// Processes map memory at different addresses, which agree only within a page of 2 MiB.
  TILEWIRE_DEVICE static u64* stamp_of(LinkClocks* clocks, const void* flag) {
    const auto word = static_cast<u32>(reinterpret_cast<u64>(flag) % (2 << 20) / 4);
    return &clocks->stamps[(word ^ word / LinkClocks::kStamps * 2053) % LinkClocks::kStamps];
  }

  TILEWIRE_DEVICE LinkClocks* clocks_of(int pe) const {
    return reinterpret_cast<LinkClocks*>(reinterpret_cast<char*>(link_.clocks) +
                                         link_.copies.offsets[pe]);
  }

  /// Gives the time at which those bytes have passed.
  TILEWIRE_DEVICE u64 occupy(u64* clock, i64 bytes) const {
    raise(clock, now_ns());
    const auto ns = static_cast<u64>(static_cast<float>(bytes) * link_.ns_per_byte) + 1;
    return atomic_word<Atomic::add, Order::relaxed, Scope::device>(clock, ns) + ns;
  }

  TILEWIRE_DEVICE static void raise(u64* time, u64 least) {
    atomic_word<Atomic::max_unsigned, Order::relaxed, Scope::device>(time, least);
  }
  TILEWIRE_DEVICE static u64 read(const u64* time) {
    return load<Order::relaxed, Scope::device>(time);
  }
  TILEWIRE_DEVICE static void linger(u64 until) {
    while (now_ns() < until) {
    }
  }

  const EmulatedLink<kPes>& link_;
};

/// The bytes of a tile at `origin` that lie inside the array.
template <class T, int kRank, class Index, class... At>
TILEWIRE_DEVICE i64 bytes_inside(const Array<T, kRank, Index>& array,
                                 const i64 (&extents)[kRank + 1], At... origin) {
  const i64 starts[] = {origin..., 0};
  i64 bytes = sizeof(T);
#pragma unroll
  for (int axis = 0; axis < kRank; ++axis) {
    const i64 end = starts[axis] + extents[axis];
    const i64 inside =
        (end < array.shape[axis] ? end : array.shape[axis]) - (starts[axis] > 0 ? starts[axis] : 0);
    bytes *= inside > 0 ? inside : 0;
  }
  return bytes;
}

}  // namespace tilewire::device
