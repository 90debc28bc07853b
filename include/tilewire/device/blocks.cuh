#pragma once

#include "tilewire/device/ptx/memory.cuh"
#include "tilewire/device/ptx/thread.cuh"

/// The grid is virtual: a persistent CTA may run many of its blocks.
namespace tilewire::device {

class Blocks {
 public:
  TILEWIRE_DEVICE explicit Blocks(const Grid& grid) : grid_(grid) {}

  /// For a launch with a CTA for each block.
  TILEWIRE_DEVICE void enter_own() {
    id[0] = static_cast<i32>(cta_index<0>());
    id[1] = static_cast<i32>(cta_index<1>()) + grid_.first[1];
    id[2] = static_cast<i32>(cta_index<2>()) + grid_.first[2];
  }

  TILEWIRE_DEVICE void enter(i32 block) {
    linear = block;
    const u32 row =
        grid_.size[0] > block ? 0 : static_cast<u32>(block) / static_cast<u32>(grid_.size[0]);
    const u32 plane = grid_.size[2] == 1 ? 0 : row / static_cast<u32>(grid_.size[1]);
    id[0] = block - static_cast<i32>(row) * grid_.size[0];
    id[1] = static_cast<i32>(row) - static_cast<i32>(plane) * grid_.size[1];
    id[2] = static_cast<i32>(plane);
  }

  TILEWIRE_DEVICE u32 count() const {
    return static_cast<u32>(grid_.size[0]) * grid_.size[1] * grid_.size[2];
  }

  /// See `Call::kHashedGrid`. Zero for a grid of one axis.
  TILEWIRE_DEVICE u32 shape_hash() const {
    const u32 hash = (grid_.size[2] * 0x9e3779b1U + grid_.size[1]) * 0x85ebca6bU + grid_.size[0];
    return grid_.size[1] == 1 && grid_.size[2] == 1 ? 0 : hash | Call::kHashedGrid;
  }

  /// The next three give a linear id, or -1 once there is none left.
  TILEWIRE_DEVICE i32 next_static() {
    const u32 block = cta_index<0>() + taken_++ * cta_count();
    return block < count() ? static_cast<i32>(block) : -1;
  }

  /// One thread of a CTA calls this. It starts at its own number, and draws the later ones.
  /// Every block but the first wave takes a draw, and every CTA one more, which wraps the
  /// counter.
  TILEWIRE_DEVICE i32 next_balanced() {
    u32 block = cta_index<0>();
    if (taken_++ > 0) {
      if (count() <= cta_count()) return -1;
      block = cta_count() + atomic_word<Atomic::increment, Order::relaxed, Scope::device>(
                                grid_.counter, count() - 1);
    }
    return block < count() ? static_cast<i32>(block) : -1;
  }

  /// Ids go out in order, so every block that a running one may wait for has a CTA. Where there
  /// are CTAs enough, none takes two, and any block may wait for any.
  ///
  /// One thread of a CTA calls this. The launch's last draw wraps the counter to zero, for the
  /// next launch or a graph's replay. With `kFinishes` it also runs `finish`, after whatever each
  /// CTA did before its first.
  template <bool kFinishes, class Finish>
  TILEWIRE_DEVICE i32 next_in_order(Finish finish) {
    const bool one_each = count() <= cta_count();
    const bool is_first = taken_++ == 0;
    if (one_each && !is_first) return -1;
    if (kFinishes && is_first) fence<Scope::device>();
    const u32 last = (one_each ? 0 : count()) + cta_count() - 1;
    const u32 block =
        atomic_word<Atomic::increment, Order::relaxed, Scope::device>(grid_.counter, last);
    if (kFinishes && block == last) {
      fence<Scope::device>();
      finish();
    }
    return block < count() ? static_cast<i32>(block) : -1;
  }

  /// The next of the launch's transfers, or -1. One thread of each CTA draws until it gets that,
  /// and the last such draw wraps their counter.
  TILEWIRE_DEVICE i32 next_transfer(i32 transfers) const {
    const u32 number = atomic_word<Atomic::increment, Order::relaxed, Scope::device>(
        grid_.counter + 1, transfers + cta_count() - 1);
    return number < static_cast<u32>(transfers) ? static_cast<i32>(number) : -1;
  }

  i32 id[3] = {};
  i32 linear = 0;

 private:
  const Grid& grid_;
  u32 taken_ = 0;
};

}  // namespace tilewire::device
