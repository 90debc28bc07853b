#pragma once

#include <cstddef>
#include <cstdint>

#include "ir/type.h"

namespace tilewire::cpu {

/// A copy of a box of elements between two strided memories. Loads, stores, broadcasts, permutes,
/// `cat`, `extract` and `insert` are all such copies.
class StridedCopy {
 public:
  explicit StridedCopy(int element_bytes) : width_(element_bytes) {}

  /// Adds an axis inside those so far. Strides count elements, and may be zero or negative.
  void add_axis(std::int64_t extent, std::int64_t to_stride, std::int64_t from_stride) {
    if (extent == 1) return;
    const Axis axis{extent, to_stride * width_, from_stride * width_};
    if (rank_ > 0) {
      Axis& outer = axes_[rank_ - 1];
      if (outer.to_step == extent * axis.to_step && outer.from_step == extent * axis.from_step) {
        outer = {outer.extent * extent, axis.to_step, axis.from_step};
        return;
      }
    }
    axes_[rank_++] = axis;
  }

  /// The length of the parts that `for_each_run` gives.
  [[nodiscard]] std::int64_t run_bytes() const {
    const Axis last = rank_ > 0 ? axes_[rank_ - 1] : Axis{};
    return last.to_step == width_ && last.from_step == width_ ? last.extent * width_ : width_;
  }

  /// The elements need no alignment.
  void run(std::byte* to, const std::byte* from) const;
  /// Reads and writes each element whole, which needs them aligned. The reads acquire and the
  /// writes release: fences would do, but ThreadSanitizer cannot follow those.
  void run_atomically(std::byte* to, const std::byte* from) const;

  /// Calls `visit(to, from, bytes)` for each part that is unbroken at both ends, and copies
  /// nothing.
  template <class Visit>
  void for_each_run(std::byte* to, std::byte* from, const Visit& visit, int axis = 0) const {
    if (axis == rank_) return visit(to, from, width_);
    const auto [extent, to_step, from_step] = axes_[axis];
    if (axis == rank_ - 1 && to_step == width_ && from_step == width_) {
      return visit(to, from, extent * width_);
    }
    for (std::int64_t i = 0; i < extent; ++i) {
      for_each_run(to + i * to_step, from + i * from_step, visit, axis + 1);
    }
  }

  struct Axis {
    std::int64_t extent;
    std::int64_t to_step;  // in bytes
    std::int64_t from_step;
  };

 private:
  template <bool kAtomic>
  void run_planes(std::byte* to, const std::byte* from, int axis) const;

  int width_;
  int rank_ = 0;
  Axis axes_[ir::kMaxRank];
};

/// Repeats the `width` bytes at `element`.
void fill_elements(std::byte* to, const std::byte* element, int width, std::int64_t count);

}  // namespace tilewire::cpu
