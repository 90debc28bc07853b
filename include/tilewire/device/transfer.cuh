#pragma once

#include "tilewire/device/atomic.cuh"
#include "tilewire/device/ptx/pipeline.cuh"
#include "tilewire/device/signal.cuh"

/// Puts and gets, and the calls that order them. A `Threads` is a `Group`, all of which makes the
/// call. Whichever address is a peer's makes a copy a put or a get.
namespace tilewire::device {

namespace detail {

template <class Threads, int kBytes>
TILEWIRE_DEVICE void copy_pieces(char* to, const char* from, u64 bytes) {
  constexpr u32 kTogether = 4;  // loads whose latencies overlap
  constexpr u64 kStep = Threads::kSize * kBytes;
  u64 at = Threads::thread() * kBytes;
  for (; at + (kTogether - 1) * kStep < bytes; at += kTogether * kStep) {
    Bits<kBytes> pieces[kTogether];
#pragma unroll
    for (u32 i = 0; i < kTogether; ++i) pieces[i] = load_global<kBytes>(from + at + i * kStep);
#pragma unroll
    for (u32 i = 0; i < kTogether; ++i) store_global(to + at + i * kStep, pieces[i]);
  }
  for (; at < bytes; at += kStep) store_global(to + at, load_global<kBytes>(from + at));
}

/// Moves the middle in the widest pieces for which the two addresses are aligned alike.
template <class Threads, int kBytes = 16>
TILEWIRE_DEVICE void copy_bytes(char* to, const char* from, u64 bytes) {
  const auto start = reinterpret_cast<u64>(to);
  if constexpr (kBytes > 1) {
    if ((start - reinterpret_cast<u64>(from)) % kBytes != 0)
      return copy_bytes<Threads, kBytes / 2>(to, from, bytes);
  }
  const u64 head = op::min(-start % kBytes, bytes);
  const u64 end = bytes - (bytes - head) % kBytes;
  copy_pieces<Threads, kBytes>(to + head, from + head, end - head);
  for (u64 i = Threads::thread(); i < head + bytes - end; i += Threads::kSize) {
    const u64 at = i < head ? i : end + i - head;
    store_global(to + at, load_global<1>(from + at));
  }
}

}  // namespace detail

/// Copies between two places in global memory, of any alignment. On return the source may be
/// overwritten, and the group sees the destination.
template <class Threads = Thread, class T>
TILEWIRE_DEVICE void get(T* destination, const T* source, u64 count) {
  Threads::sync();
  detail::copy_bytes<Threads>(reinterpret_cast<char*>(destination),
                              reinterpret_cast<const char*>(source), count * sizeof(T));
  Threads::sync();
}

/// The same, but dropped in a dead world.
template <class Threads = Thread, class T>
TILEWIRE_DEVICE void put(T* destination, const T* source, u64 count) {
  get<Threads>(destination, source, failed() ? 0 : count);
}

/// Whoever sees the flag change also sees the data, and all that the group did before.
template <class Threads = Thread, bool kAdds = true, Scope kScope = Scope::system, class T,
          class Word>
TILEWIRE_DEVICE void put_signal(T* destination, const T* source, u64 count, Word* flag,
                                Word value) {
  put<Threads>(destination, source, count);
  if (Threads::thread() == 0) signal<kAdds, kScope>(flag, value);
}

/// Adds `count` elements into `destination`, each atomically, in no order.
template <class Threads = Thread, Scope kScope = Scope::system, class T>
TILEWIRE_DEVICE void put_add(T* destination, const T* source, u64 count) {
  constexpr u32 kWidth = 16 / sizeof(T);
  if (failed()) count = 0;
  Threads::sync();
  u64 done = 0;
  if constexpr (TILEWIRE_ARCH >= 900 && (Half<T> || Same<T, float>)) {
    if ((reinterpret_cast<u64>(destination) | reinterpret_cast<u64>(source)) % 16 == 0)
      done = count - count % kWidth;
    for (u64 i = Threads::thread() * kWidth; i < done; i += Threads::kSize * kWidth)
      add_vector<T, kScope>(destination + i, load_global<16>(source + i));
  }
  for (u64 i = done + Threads::thread(); i < count; i += Threads::kSize)
    atomic_add<Order::relaxed, kScope>(destination + i, load(source + i));
  Threads::sync();
}

// ---- TMA, on sm_90. One thread makes these calls. Addresses and sizes are multiples of 16, and an
// address in shared memory is a 32-bit number.

/// Starts a put from shared memory, whose writers have each called `fence_async_shared` and then
/// met this thread at a barrier. `flush` frees the source, and `quiet` completes the put.
TILEWIRE_DEVICE void tma_put(void* destination, u32 source, u32 bytes) {
  if (failed()) return;
  fence_async_global();
  bulk_store(destination, source, bytes);
  commit_stores();
}

/// Starts a get into shared memory. It is one arrival at the mbarrier, made once it has landed.
TILEWIRE_DEVICE void tma_get(u32 destination, const void* source, u32 bytes, u32 barrier) {
  fence_async_global();
  mbarrier_arrive_expecting(barrier, bytes);
  bulk_load(destination, source, bytes, barrier);
}

/// Puts and gets from global memory to global memory, which TMA passes through `kStages` buffers of
/// `kStageBytes` in shared memory.
template <u32 kStageBytes = 8192, u32 kStages = 4>
class Courier {
 public:
  static_assert(kStageBytes % 16 == 0 && kStages >= 2);
  enum : u32 { kSharedBytes = kStages * (kStageBytes + 8) };

  TILEWIRE_DEVICE explicit Courier(u32 shared) : shared_(shared) {
    for (u32 i = 0; i < kStages; ++i) mbarrier_init(barrier(i), 1);
    fence_async_shared();
  }

  /// On return the source may be overwritten. `quiet` completes the copy.
  TILEWIRE_DEVICE void copy(void* destination, const void* source, u64 bytes) {
    const u64 pieces = failed() ? 0 : (bytes + kStageBytes - 1) / kStageBytes;
    const auto size = [&](u64 i) {
      return static_cast<u32>(op::min(bytes - i * kStageBytes, u64{kStageBytes}));
    };
    fence_async_global();
    await_store_sources<0>();
    for (u64 loaded = 0, i = 0; i < pieces; ++i) {
      // All stages fill but that of the last piece, which may still be leaving.
      await_store_sources<1>();
      for (; loaded < pieces && loaded < i + kStages - 1; ++loaded) {
        const u64 piece = earlier_pieces_ + loaded;
        mbarrier_arrive_expecting(barrier(piece), size(loaded));
        bulk_load(stage(piece), static_cast<const char*>(source) + loaded * kStageBytes,
                  size(loaded), barrier(piece));
      }
      const u64 piece = earlier_pieces_ + i;
      mbarrier_wait(barrier(piece), piece / kStages % 2);
      bulk_store(static_cast<char*>(destination) + i * kStageBytes, stage(piece), size(i));
      commit_stores();
    }
    earlier_pieces_ += pieces;
  }

 private:
  TILEWIRE_DEVICE u32 stage(u64 piece) const { return shared_ + piece % kStages * kStageBytes; }
  TILEWIRE_DEVICE u32 barrier(u64 piece) const {
    return shared_ + kStages * kStageBytes + piece % kStages * 8;
  }

  u32 shared_;
  u64 earlier_pieces_ = 0;
};

// ---- Order

/// The sources of the group's TMA puts may be overwritten.
template <class Threads = Thread>
TILEWIRE_DEVICE void flush() {
  if constexpr (TILEWIRE_ARCH >= 900) await_store_sources<0>();
  Threads::sync();
}

/// All the group's writes are complete, at every PE.
template <class Threads = Thread, Scope kScope = Scope::system>
TILEWIRE_DEVICE void quiet() {
  if constexpr (TILEWIRE_ARCH >= 900) await_stores();
  Threads::sync();
  if (Threads::thread() == 0) fence<kScope>();
  Threads::sync();
}

/// The group's earlier writes to a PE land before its later ones. To a mapped peer, nothing cheaper
/// than completing them gives that.
template <class Threads, Scope kScope = Scope::system>
TILEWIRE_DEVICE void fence() {
  quiet<Threads, kScope>();
}

}  // namespace tilewire::device
