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
__forceinline__ bool failed() { return load_shared_relaxed(shared_base()) != 0; }

__forceinline__ void set_failed(bool failed) {
  store_shared_relaxed(shared_base(), failed ? 1 : 0);
}

__forceinline__ void fail(const Site& site, FailureKind kind, i32 other_pe, i64 index = 0,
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

/// Whether what has waited since `start_ns` must stop. Where the reason is another's failure, it
/// notes that, so that a `fail` which follows records nothing.
__forceinline__ bool out_of_time(const World& world, u64 start_ns) {
  // The mark is in host memory, microseconds away, so a short wait never looks.
  constexpr u64 kShortWaitNs = 200'000;
  if (failed()) return true;
  const u64 waited = now_ns() - start_ns;
  if (waited < kShortWaitNs) return false;
  if (load<Order::relaxed, Scope::system>(world.dead) == 0) return waited > world.timeout_ns;
  set_failed(true);
  return true;
}

/// The deadline of one spin.
class Patience {
 public:
  /// Call it after each poll that fails.
  __forceinline__ bool is_over(const World& world) {
    constexpr u32 kPollsBetweenLooks = 64;
    if (polls_++ % kPollsBetweenLooks != 0) return false;
    if (start_ns_ == 0) start_ns_ = now_ns();
    return out_of_time(world, start_ns_);
  }

 private:
  u32 polls_ = 0;
  u64 start_ns_ = 0;
};

}  // namespace tilewire::device
