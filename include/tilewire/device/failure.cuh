#pragma once

#include "tilewire/device/array.cuh"
#include "tilewire/device/group.cuh"

/// No wait is endless, and no failure traps. The first is recorded for the host and marks the world
/// dead; from then on waits fall through, puts and signals are dropped, and kernels run out.
namespace tilewire::device {

/// Where a failure would be: the PE, the block and the operation.
struct Site {
  const World& world;
  const i32 (&block)[3];
  u32 number;
};

/// Whether this CTA knows that the world is dead.
TILEWIRE_DEVICE bool failed() { return load_shared_relaxed(shared_base()) != 0; }

TILEWIRE_DEVICE void set_failed(bool failed) {
  store_shared_relaxed(shared_base(), failed ? 1 : 0);
}

/// A CTA of a hand-written kernel. All its `kThreads` make one before any other call.
template <u32 kThreads>
class Caller {
 public:
  TILEWIRE_DEVICE explicit Caller(const World& world)
      : world_(world),
        block_{static_cast<i32>(cta_index<0>()), static_cast<i32>(cta_index<1>()),
               static_cast<i32>(cta_index<2>())} {
    if (thread_index() == 0) set_failed(false);
    Group<kThreads>::sync();
  }

  /// A failure there will carry `number`, which may well be `__LINE__`.
  TILEWIRE_DEVICE Site at(u32 number) const { return {world_, block_, number}; }

 private:
  const World& world_;
  i32 block_[3];
};

/// `describe` fills in the fields that the kind of failure has.
template <class Describe>
TILEWIRE_DEVICE void record_failure(const Site& site, FailureKind kind, Describe describe) {
  const World& world = site.world;
  // What a block computes after a failure means nothing, and must not be reported.
  if (failed()) return;
  set_failed(true);
  if (atomic_word<Atomic::exchange, Order::relaxed, Scope::device>(world.failure_claim, 1U) != 0)
    return;
  Failure& failure = *world.failure;
  failure.kernel = world.kernel;
  failure.site = site.number;
  for (int axis = 0; axis < 3; ++axis) failure.block[axis] = site.block[axis];
  describe(failure);
  store<Order::release, Scope::system>(&failure.kind, kind);
  store<Order::release, Scope::system>(world.dead, 1U);
}

TILEWIRE_DEVICE void fail(const Site& site, FailureKind kind, i32 other_pe = -1, i64 index = 0,
                          i64 awaited = 0, i64 seen = 0) {
  record_failure(site, kind, [&](Failure& failure) {
    failure.other_pe = other_pe;
    failure.index = index;
    failure.awaited = awaited;
    failure.seen = seen;
  });
}

/// Tells something that goes on for long when to stop. Where the reason is another's failure it
/// notes that, so that a `fail` which follows records nothing.
class Watch {
 public:
  /// It may last `timeouts` times the world's timeout, or with zero for ever.
  TILEWIRE_DEVICE bool is_over(const World& world, u32 timeouts) {
    // The mark is in host memory. Thousands of warps that looked often would fill the bus, and
    // hold up the very fences that they are waiting for.
    constexpr u64 kNsBetweenLooks = 4'000'000;
    if (failed()) return true;
    const u64 now = now_ns();
    if (start_ns_ == 0) start_ns_ = now;
    if (looked_ns_ == 0) looked_ns_ = now;
    if (now - looked_ns_ < kNsBetweenLooks) return false;
    looked_ns_ = now;
    const u64 marks = load_ordered<8, Order::relaxed, Scope::system>(world.dead);
    if (static_cast<u32>(marks) != 0) {
      set_failed(true);
      return true;
    }
    if (marks != 0) restart();
    return start_ns_ != 0 && timeouts != 0 && now - start_ns_ > timeouts * world.timeout_ns;
  }

  TILEWIRE_DEVICE void restart() { start_ns_ = 0; }

 private:
  u64 start_ns_ = 0;
  u64 looked_ns_ = 0;
};

/// The watch of a loop that polls and also works: its time runs while the polls give no news.
class LoopWatch {
 public:
  template <class T>
  TILEWIRE_DEVICE void observe(T polled) {
    const u64 word = to_word(polled);
    seen_ = seen_ * 31 + static_cast<u32>(word ^ word >> 32);
  }

  /// Call it once an iteration.
  TILEWIRE_DEVICE bool is_over(const World& world, u32 timeouts) {
    if (seen_ != seen_before_) watch_.restart();
    seen_before_ = seen_;
    seen_ = 0;
    return watch_.is_over(world, timeouts);
  }

 private:
  Watch watch_;
  u32 seen_ = 0;
  u32 seen_before_ = 0;
};

/// The deadline of one spin.
class Patience {
 public:
  /// Call it after each poll that fails. Most spins end before this reads the clock.
  TILEWIRE_DEVICE bool is_over(const World& world, u32 timeouts = 1) {
    constexpr u32 kPollsBetweenLooks = 64;
    if (++polls_ == 1) return failed();
    return polls_ % kPollsBetweenLooks == 0 && watch_.is_over(world, timeouts);
  }

 private:
  u32 polls_ = 0;
  Watch watch_;
};

}  // namespace tilewire::device
