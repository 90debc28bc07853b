#pragma once

#include "tilewire/device/array.cuh"
#include "tilewire/device/blocks.cuh"

/// No wait is endless, and no failure traps. The first is recorded for the host and marks the world
/// dead; from then on waits fall through, puts and signals are dropped, and kernels run out.
namespace tilewire::device {

/// Where a failure would be: the PE, the block and the operation.
struct Site {
  const World& world;
  const Blocks& blocks;
  u32 number;
};

/// Whether this thread block knows that the world is dead.
TILEWIRE_DEVICE bool failed() { return load_shared_relaxed(shared_base()) != 0; }

TILEWIRE_DEVICE void set_failed(bool failed) {
  store_shared_relaxed(shared_base(), failed ? 1 : 0);
}

TILEWIRE_DEVICE void fail(const Site& site, FailureKind kind, i32 other_pe, i64 index = 0,
                          i64 awaited = 0, i64 seen = 0) {
  const World& world = site.world;
  // What a block computes after a failure means nothing, and must not be reported.
  if (failed()) return;
  set_failed(true);
  if (atomic_word<Atomic::exchange, Order::relaxed, Scope::device>(world.failure_claim, 1U) != 0)
    return;
  Failure& failure = *world.failure;
  failure.kernel = world.kernel;
  failure.site = site.number;
  failure.other_pe = other_pe;
  for (int axis = 0; axis < 3; ++axis) failure.block[axis] = site.blocks.id[axis];
  failure.index = index;
  failure.awaited = awaited;
  failure.seen = seen;
  store<Order::release, Scope::system>(&failure.kind, kind);
  store<Order::release, Scope::system>(world.dead, 1U);
}

/// Tells something that goes on for long when to stop. Where the reason is another's failure it
/// notes that, so that a `fail` which follows records nothing.
class Watch {
 public:
  TILEWIRE_DEVICE bool is_over(const World& world, bool has_deadline) {
    // The mark is in host memory, microseconds away, so a short wait never looks.
    constexpr u64 kNsBetweenLooks = 200'000;
    if (failed()) return true;
    const u64 now = now_ns();
    if (start_ns_ == 0) start_ns_ = looked_ns_ = now;
    if (now - looked_ns_ < kNsBetweenLooks) return false;
    looked_ns_ = now;
    if (load<Order::relaxed, Scope::system>(world.dead) == 0)
      return has_deadline && now - start_ns_ > world.timeout_ns;
    set_failed(true);
    return true;
  }

 private:
  u64 start_ns_ = 0;
  u64 looked_ns_ = 0;
};

/// The deadline of one spin.
class Patience {
 public:
  /// Call it after each poll that fails.
  TILEWIRE_DEVICE bool is_over(const World& world) {
    constexpr u32 kPollsBetweenLooks = 64;
    return polls_++ % kPollsBetweenLooks == 0 && watch_.is_over(world, true);
  }

 private:
  u32 polls_ = 0;
  Watch watch_;
};

}  // namespace tilewire::device
