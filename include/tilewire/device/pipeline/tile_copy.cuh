#pragma once

#include "tilewire/device/array.cuh"
#include "tilewire/device/group.cuh"
#include "tilewire/device/ptx/pipeline.cuh"

namespace tilewire::device {

/// A tile's place in an array. Its rows run along `kAxis`, which has unit stride, and the other
/// strides are positive.
template <class T, int kAxis, u32... kExtents>
class TilePlace {
 public:
  enum : int { kRank = sizeof...(kExtents) };
  enum : u32 { kBytes = (kExtents * ...) * sizeof(T) };

  template <class Index>
  TILEWIRE_DEVICE TilePlace(const Array<T, kRank, Index>& array, const i64 (&origin)[kRank])
      : first_(array.data) {
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) {
      is_inside_ &= origin[axis] >= 0 && array.shape[axis] - origin[axis] >= extent(axis);
      strides_[axis] = array.strides[axis];
      first_ += origin[axis] * strides_[axis];
    }
  }

  TILEWIRE_DEVICE static constexpr u32 row_bytes() { return extent(kAxis) * sizeof(T); }
  TILEWIRE_DEVICE bool is_inside() const { return is_inside_; }

  /// The address of one of the tile's bytes, which count row by row.
  TILEWIRE_DEVICE char* at(u32 byte) const {
    T* row = first_;
    u32 rest = byte / row_bytes();
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) {
      if (axis == kAxis) continue;
      row += rest % extent(axis) * strides_[axis];
      rest /= extent(axis);
    }
    return reinterpret_cast<char*>(row) + byte % row_bytes();
  }

 private:
  TILEWIRE_DEVICE static constexpr u32 extent(int axis) {
    constexpr u32 kAll[] = {kExtents...};
    return kAll[axis];
  }

  T* first_;
  i64 strides_[kRank];
  bool is_inside_ = true;
};

/// sm_90: moves tiles from array to array by TMA, through shared memory and no register.
class TileCopier {
 public:
  TILEWIRE_DEVICE explicit TileCopier(u32 barrier) : barrier_(barrier) {}

  /// One thread calls this, before a barrier among all.
  TILEWIRE_DEVICE void initialise() const { mbarrier_init(barrier_, 1); }

  /// The group's earlier accesses come before the copy, and its later ones after. Returns false,
  /// having done nothing, for a tile that an edge cuts or that would overwrite its own later parts.
  template <class Threads, u32 kBufferBytes, class Place>
  TILEWIRE_DEVICE bool copy(u32 buffer, const Place& to, const Place& from, bool may_write) {
    constexpr u32 kLast = Place::kBytes - 1;
    constexpr u32 kPiece = Place::row_bytes() < 4096 ? Place::row_bytes() : 4096;
    const bool overlap = to.at(0) <= from.at(kLast) && from.at(0) <= to.at(kLast);
    if (!to.is_inside() || !from.is_inside() || (Place::kBytes > kBufferBytes && overlap))
      return false;
    const u32 first = Threads::thread() * kPiece;
    Threads::sync();
    if (first < kBufferBytes) {
      fence_async_global();
      fence_async_shared();
    }
#pragma unroll 1
    for (u32 part = 0; part < Place::kBytes; part += kBufferBytes) {
      if (first == 0) mbarrier_arrive_expecting(barrier_, kBufferBytes);
      for (u32 i = first; i < kBufferBytes; i += Threads::kSize * kPiece)
        bulk_load(buffer + i, from.at(part + i), kPiece, barrier_);
      if (first < kBufferBytes) {
        mbarrier_wait(barrier_, phase_);
        for (u32 i = first; i < kBufferBytes && may_write; i += Threads::kSize * kPiece)
          bulk_store(to.at(part + i), buffer + i, kPiece);
        commit_stores();
        part + kBufferBytes < Place::kBytes ? await_store_sources<0>() : await_stores();
      }
      phase_ ^= 1;
      Threads::sync();
    }
    return true;
  }

 private:
  u32 barrier_;
  u32 phase_ = 0;
};

}  // namespace tilewire::device
