#pragma once

#include "tilewire/device/comm/network.cuh"

namespace tilewire::device {

/// A tile on its way to or from an unmapped PE. A network cannot reach registers, so the tile
/// passes through a staging slot, a part at a time, and each unbroken run of it is one message.
///
/// `kExtents` are the tile's, in the order in which the slot holds it: the axis of unit stride
/// last. An element's `number` counts in that order. All of `Threads` makes the calls but `write`
/// and `read`, which ignore a vector of another part.
template <class Threads, class T, u32... kExtents>
class StagedTile {
  enum : u32 {
    kRank = sizeof...(kExtents),
    kElements = (kExtents * ...),
    kPartElements =
        kElements * sizeof(T) < kStagingSlotBytes ? kElements : kStagingSlotBytes / sizeof(T),
  };

 public:
  enum : u32 { kParts = kElements / kPartElements };

  /// `axes` are the array's, in that order. The holder of a slot waits for nothing but the network,
  /// so groups can share slots without a deadlock.
  template <class Index, u32 kStraddling>
  TILEWIRE_DEVICE StagedTile(const Network& network, const Array<T, kRank, Index>& array,
                             const Window<T, kRank, Index, kStraddling>& tile,
                             const int (&axes)[kRank])
      : network_(network), pe_(tagged_pe(array.data)), first_(untagged(tile.first)) {
    constexpr u32 kExtent[] = {kExtents...};
#pragma unroll
    for (u32 i = 0; i < kRank; ++i) {
      room_[i] = static_cast<u32>(op::min<false, false, i64>(tile.room[axes[i]], kExtent[i]));
      lead_[i] = op::min(static_cast<u32>(tile.lead[axes[i]]), room_[i]);
      strides_[i] = tile.strides[axes[i]];
    }
    const u32 slot = (cta_index<0>() + 37 * cta_index<1>() + 101 * cta_index<2>() +
                      thread_index() / Threads::kSize) %
                     kStagingSlots;
    lock_ = network.locks + slot;
    slot_ = reinterpret_cast<T*>(network.staging + slot * kStagingSlotBytes);
    Threads::spin(Threads::thread() == 0, [&] {
      return atomic_word<Atomic::exchange, Order::acquire, Scope::device>(lock_, 1U) == 0;
    });
    Threads::sync();
  }

  TILEWIRE_DEVICE ~StagedTile() {
    Threads::sync();
    if (Threads::thread() == 0) store<Order::release, Scope::device>(lock_, 0U);
  }

  template <int kBytes>
  TILEWIRE_DEVICE void write(u32 part, u32 number, const Bits<kBytes>& vector) const {
    if (number / kPartElements == part) store_global(slot_ + number % kPartElements, vector);
  }

  TILEWIRE_DEVICE void put(u32 part) const {
    move(part,
         [&](T* remote, T* staged, u32 bytes) { nvshmem_putmem_nbi(remote, staged, bytes, pe_); });
    if (part == kParts - 1 && Threads::thread() == 0) flush_writes_to(network_, pe_);
  }

  TILEWIRE_DEVICE void get(u32 part, T padding) const {
    u32 inside = 1;
    for (u32 i = 0; i < kRank; ++i) inside *= room_[i] - lead_[i];
    if (inside < kElements) {
      Threads::sync();
      for (u32 i = Threads::thread(); i < kPartElements; i += Threads::kSize)
        store(slot_ + i, padding);
    }
    move(part,
         [&](T* remote, T* staged, u32 bytes) { nvshmem_getmem_nbi(staged, remote, bytes, pe_); });
  }

  template <int kBytes>
  TILEWIRE_DEVICE void read(u32 part, u32 number, Bits<kBytes>& vector) const {
    if (number / kPartElements == part)
      vector = load_global<kBytes>(slot_ + number % kPartElements);
  }

 private:
  /// Shares out the part's runs among the threads, and returns when all have arrived.
  template <class Start>
  TILEWIRE_DEVICE void move(u32 part, Start start) const {
    constexpr u32 kExtent[] = {kExtents...};
    // Of every `span` elements, the first `run` lie side by side in the array. A tile that starts
    // before the array is rare, and goes element by element along that axis.
    u32 span = 1;
    u32 run = 1;
    bool is_unbroken = true;
#pragma unroll
    for (int axis = kRank - 1; axis >= 0; --axis) {
      is_unbroken = is_unbroken && run == span && lead_[axis] == 0 &&
                    (kExtent[axis] == 1 || strides_[axis] == span);
      run = is_unbroken ? span * room_[axis] : run;
      span *= is_unbroken ? kExtent[axis] : 1;
    }
    const u32 step = op::min(span, u32{kPartElements});

    Threads::sync();
    if (Threads::thread() * step < kPartElements && !failed()) {
      fence<Scope::system>();
#pragma unroll 1
      for (u32 at = Threads::thread() * step; at < kPartElements; at += Threads::kSize * step) {
        const u32 number = part * kPartElements + at;
        T* remote = first_;
        bool is_inside = true;
        u32 rest = number;
#pragma unroll
        for (int axis = kRank - 1; axis >= 0; rest /= kExtent[axis--]) {
          is_inside = is_inside && rest % kExtent[axis] >= lead_[axis] &&
                      rest % kExtent[axis] < room_[axis];
          remote += rest % kExtent[axis] * strides_[axis];
        }
        if (is_inside) start(remote, slot_ + at, op::min(run - number % span, step) * sizeof(T));
      }
    }
    // One thread's quiet completes what others began before a barrier.
    Threads::sync();
    if (Threads::thread() == 0) nvshmem_quiet();
    Threads::sync();
  }

  const Network& network_;
  i32 pe_;
  T* first_;
  u32 lead_[kRank];
  u32 room_[kRank];
  i64 strides_[kRank];
  u32* lock_;
  T* slot_;
};

}  // namespace tilewire::device
