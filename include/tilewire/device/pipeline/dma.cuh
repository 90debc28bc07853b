#pragma once

#include "tilewire/device/array.cuh"
#include "tilewire/device/group.cuh"
#include "tilewire/device/ptx/pipeline.cuh"

namespace tilewire::device {

/// sm_90: one warp copies arrays of any size by TMA, through `kBytes` of shared memory. Their last
/// axis has unit stride, and their rows start at multiples of 16 bytes.
template <u32 kBytes>
class Dma {
 public:
  TILEWIRE_DEVICE Dma(u32 barriers, u32 data) : barriers_(barriers), data_(data) {}

  /// One thread calls this, before a barrier among all.
  TILEWIRE_DEVICE void initialise() const {
    for (u32 stage = 0; stage < kStages; ++stage) mbarrier_init(barrier(stage), 1);
  }

  /// The warp's earlier accesses come before the copy, and its later ones after. What it has loaded
  /// once, it stores to all the `copies` of `to`.
  template <class T, int kRank, class Index>
  TILEWIRE_DEVICE void copy(Displacements copies, const Array<T, kRank, Index>& to,
                            const Array<T, kRank, Index>& from) {
    fence();
    copy_axis<0>(copies, to, from, to.data, from.data);
    await_stores();
    fence();
  }

  /// The same for the rows of a matrix that `chosen` names. Those that it lacks are skipped.
  template <class T, class Index, class ChosenIndex>
  TILEWIRE_DEVICE void copy(Displacements copies, const Array<T, 2, Index>& to,
                            const Array<T, 2, Index>& from,
                            const Array<i32, 1, ChosenIndex>& chosen) {
    const Index rows = shared_extent(to, from, 0);
    if (rows == 0) return;
    fence();
    copy_rows(copies, rows_of(to.data, to.strides[0]), rows_of(from.data, from.strides[0]),
              static_cast<i32>(chosen.shape[0]), shared_extent(to, from, 1) * i64{sizeof(T)},
              [&](i32 i) {
                const i32 row = load(chosen.address(i));
                return row < rows ? row : -1;
              });
    await_stores();
    fence();
  }

 private:
  enum : u32 { kStages = 4, kStageBytes = kBytes / kStages, kVector = 16 };

  /// One end of a copy.
  struct Rows {
    char* first;
    i64 pitch;
  };

  template <class T>
  TILEWIRE_DEVICE static Rows rows_of(T* first, i64 stride) {
    return {reinterpret_cast<char*>(first), stride * i64{sizeof(T)}};
  }

  /// Shapes that differ fail an assertion, but in another warp, and perhaps later.
  template <class Any>
  TILEWIRE_DEVICE static auto shared_extent(const Any& to, const Any& from, int axis) {
    return to.shape[axis] < from.shape[axis] ? to.shape[axis] : from.shape[axis];
  }

  TILEWIRE_DEVICE static void fence() {
    sync_warp();
    fence_async_global();
    sync_warp();
  }

  template <int kAxis, class T, int kRank, class Index>
  TILEWIRE_DEVICE void copy_axis(Displacements copies, const Array<T, kRank, Index>& to,
                                 const Array<T, kRank, Index>& from, T* target, T* source) {
    if constexpr (kAxis + 2 < kRank) {
#pragma unroll 1
      for (Index i = 0; i < shared_extent(to, from, kAxis); ++i) {
        copy_axis<kAxis + 1>(copies, to, from, target + i64{i} * to.strides[kAxis],
                             source + i64{i} * from.strides[kAxis]);
      }
    } else {
      const Index width = shared_extent(to, from, kRank - 1);
      const i32 rows = kRank > 1 ? static_cast<i32>(shared_extent(to, from, kAxis)) : 1;
      const bool is_one_run = to.strides[kAxis] == width && from.strides[kAxis] == width;
      copy_rows(copies, rows_of(target, to.strides[kAxis]), rows_of(source, from.strides[kAxis]),
                is_one_run ? 1 : rows, i64{sizeof(T)} * width * (is_one_run ? rows : 1),
                [](i32 i) { return i; });
    }
  }

  /// `row_at(i)` is the i-th of `count` rows to copy, or negative for none. Each lane takes a row.
  template <class RowAt>
  TILEWIRE_DEVICE void copy_rows(Displacements copies, Rows to, Rows from, i32 count, i64 row_bytes,
                                 RowAt row_at) {
    const i64 whole = row_bytes / kVector * kVector;
#pragma unroll 1
    for (i32 first = 0; first < count; first += Warp::kSize) {
      const u32 rows = count - first < i32{Warp::kSize} ? count - first : Warp::kSize;
      const i32 row = Warp::thread() < rows ? row_at(first + Warp::thread()) : -1;
      const char* source = from.first + (row > 0 ? row : 0) * from.pitch;
      const auto to_each = [&, target = to.first + row * to.pitch](i64 at, auto write) {
#pragma unroll 1
        for (i32 i = 0; i < copies.count && row >= 0; ++i) {
          if (char* copy = target + copies[i]; copy != source) write(copy + at);
        }
      };
#pragma unroll 1
      for (i64 at = whole; at < row_bytes && row >= 0; ++at)
        to_each(at, [&](char* target) { store(target, load(source + at)); });
      if (whole > 0) stream(source, rows, whole, to_each);
    }
  }

  /// A stage takes a piece of one lane's row, or as many whole rows as fit. The warp shares its
  /// scheduler with those that compute, so each instruction in this loop costs bandwidth.
  template <class ToEach>
  TILEWIRE_DEVICE void stream(const char* source, u32 rows, i64 row_bytes, ToEach to_each) {
    constexpr u32 kAhead = kStages - 1;
    const u32 lane = Warp::thread();
    const auto pieces = static_cast<u32>((row_bytes + kStageBytes - 1) / kStageBytes);
    const auto last = static_cast<u32>(row_bytes - i64{pieces - 1} * kStageBytes);
    const u32 together = pieces > 1 ? 1 : kStageBytes / last;
    const u32 steps = (rows + together - 1) / together * pieces;
    const u32 start = lane < rows ? lane / together * pieces : steps;
    const u32 offset = lane % together * last;
    const u32 led = offset != 0 ? 0 : rows - lane < together ? rows - lane : together;
#pragma unroll 1
    for (u32 step = 0; step < steps + kAhead; ++step) {
      if (step >= kAhead) {
        const u32 turn = stored_ + step - kAhead;
        mbarrier_wait(barrier(turn), turn / kStages % 2);
        if (const u32 piece = step - kAhead - start; piece < pieces) {
          to_each(i64{piece} * kStageBytes, [&](char* target) {
            bulk_store(target, stage(turn) + offset, piece + 1 < pieces ? kStageBytes : last);
          });
        }
        commit_stores();
      }
      if (step >= steps) continue;
      await_store_sources<1>();  // The stage's last store is the newest but one, or older.
      sync_warp();
      if (const u32 piece = step - start; piece < pieces) {
        const u32 turn = stored_ + step;
        const u32 bytes = piece + 1 < pieces ? kStageBytes : last;
        if (led != 0) mbarrier_arrive_expecting(barrier(turn), led * bytes);
        bulk_load(stage(turn) + offset, source + i64{piece} * kStageBytes, bytes, barrier(turn));
      }
    }
    stored_ += steps;
  }

  TILEWIRE_DEVICE u32 barrier(u32 turn) const { return barriers_ + 8 * (turn % kStages); }
  TILEWIRE_DEVICE u32 stage(u32 turn) const { return data_ + kStageBytes * (turn % kStages); }

  u32 barriers_;
  u32 data_;
  u32 stored_ = 0;  // stages, since the kernel began
};

}  // namespace tilewire::device
