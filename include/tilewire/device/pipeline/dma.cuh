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
    if (from.shape[0] == 0) return;
    fence();
    copy_rows(copies, rows_of(to.data, to.strides[0]), rows_of(from.data, from.strides[0]),
              static_cast<i32>(chosen.shape[0]), from.shape[1] * i64{sizeof(T)}, [&](i32 i) {
                const i32 row = load(chosen.address(i));
                return row < from.shape[0] ? row : -1;
              });
    await_stores();
    fence();
  }

 private:
  enum : u32 { kStages = 4, kStageBytes = kBytes / kStages, kVector = 16 };

  /// One end of a copy. A stage takes a piece of a row, or as many whole ones as fit.
  struct Rows {
    char* first;
    i64 pitch;
    i32 next = 0;
    i64 done = 0;  // bytes of that one
  };

  template <class T>
  TILEWIRE_DEVICE static Rows rows_of(T* first, i64 stride) {
    return {reinterpret_cast<char*>(first), stride * i64{sizeof(T)}};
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
      for (Index i = 0; i < from.shape[kAxis]; ++i) {
        copy_axis<kAxis + 1>(copies, to, from, target + i64{i} * to.strides[kAxis],
                             source + i64{i} * from.strides[kAxis]);
      }
    } else {
      const Index width = from.shape[kRank - 1];
      const i32 rows = kRank > 1 ? static_cast<i32>(from.shape[kAxis]) : 1;
      const bool is_one_run = to.strides[kAxis] == width && from.strides[kAxis] == width;
      copy_rows(copies, rows_of(target, to.strides[kAxis]), rows_of(source, from.strides[kAxis]),
                is_one_run ? 1 : rows, i64{sizeof(T)} * width * (is_one_run ? rows : 1),
                [](i32 i) { return i; });
    }
  }

  /// `row_at(i)` is the i-th of `count` rows to copy, or negative for none.
  template <class RowAt>
  TILEWIRE_DEVICE void copy_rows(Displacements copies, Rows to, Rows from, i32 count, i64 row_bytes,
                                 RowAt row_at) {
    const auto to_each = [&, source = from.first](i64 at, auto write) {
#pragma unroll 1
      for (i32 i = 0; i < copies.count; ++i) {
        char* target = to.first + copies[i];
        if (target != source || to.pitch != from.pitch) write(target + at);
      }
    };
    const i64 whole = row_bytes / kVector * kVector;
    if (const i64 at = whole + Warp::thread(); at < row_bytes) {
#pragma unroll 1
      for (i32 i = 0; i < count; ++i) {
        const i32 row = row_at(i);
        if (row < 0) continue;
        const char byte = load(from.first + row * from.pitch + at);
        to_each(row * to.pitch + at, [&](char* target) { store(target, byte); });
      }
    }
    if (whole == 0) return;

    const i32 most_rows = whole < kStageBytes ? kStageBytes / static_cast<u32>(whole) : 1;
    u32 loaded = stored_;
#pragma unroll 1
    while (to.next < count) {
      const bool loads = from.next < count && loaded - stored_ < kStages - 1;
      const auto move = [&](Rows& end, u32 turn, auto before, auto issue) {
        const i32 rows = count - end.next < most_rows ? count - end.next : most_rows;
        const auto bytes =
            static_cast<u32>(whole - end.done < kStageBytes ? whole - end.done : kStageBytes);
        before(rows * bytes);
#pragma unroll 1
        for (i32 i = Warp::thread(); i < rows; i += Warp::kSize)
          issue(stage(turn) + i * bytes, row_at(end.next + i), bytes);
        sync_warp();
        end.done = end.done + bytes < whole ? end.done + bytes : 0;
        if (end.done == 0) end.next += rows;
      };
      if (loads) {
        const u32 full = barrier(loaded);
        const auto expect = [&](u32 bytes) {
          await_store_sources<1>();  // The stage's last store is the newest but one, or older.
          if (Warp::thread() == 0) mbarrier_arrive_expecting(full, bytes);
          sync_warp();
        };
        move(from, loaded++, expect, [&](u32 buffer, i32 row, u32 bytes) {
          bulk_load(buffer, from.first + (row > 0 ? row : 0) * from.pitch + from.done, bytes, full);
        });
      } else {
        const auto await = [&](u32) { mbarrier_wait(barrier(stored_), stored_ / kStages % 2); };
        move(to, stored_, await, [&](u32 buffer, i32 row, u32 bytes) {
          if (row < 0) return;
          to_each(row * to.pitch + to.done,
                  [&](char* target) { bulk_store(target, buffer, bytes); });
        });
        commit_stores();
        ++stored_;
      }
    }
  }

  TILEWIRE_DEVICE u32 barrier(u32 turn) const { return barriers_ + 8 * (turn % kStages); }
  TILEWIRE_DEVICE u32 stage(u32 turn) const { return data_ + kStageBytes * (turn % kStages); }

  u32 barriers_;
  u32 data_;
  u32 stored_ = 0;  // stages, since the kernel began
};

}  // namespace tilewire::device
