#pragma once

#include "tilewire/device/ptx/pipeline.cuh"
#include "tilewire/device/registers.cuh"

namespace tilewire::device {

/// Stages of shared memory that one role fills and another reads, each with a `full` and an `empty`
/// mbarrier. Every thread has its own copy of this object, which counts on through all loops and
/// blocks, so a pipeline needs no prologue and never drains.
///
/// A wait sees only a phase's parity. So a thread may wait on a barrier only if the next phase
/// cannot end without it: a thread that fills waits for `empty`, and a warp that reads, for `full`.
template <u32 kStages, u32 kBytes>
class Channel {
 public:
  TILEWIRE_DEVICE Channel(u32 barriers, u32 data) : barriers_(barriers), data_(data) {}

  /// One thread calls this, before a barrier among all.
  TILEWIRE_DEVICE void initialise(u32 filling_threads, u32 reading_warps) const {
    for (u32 stage = 0; stage < kStages; ++stage) {
      mbarrier_init(full(stage), filling_threads);
      mbarrier_init(empty(stage), reading_warps);
    }
  }

  /// The next stage's address. A thread that `fills` it returns once it is free.
  TILEWIRE_DEVICE u32 producer_acquire(bool fills) const {
    if (fills) mbarrier_wait(empty(stage_), phase_ ^ 1);
    return data_ + stage_ * kBytes;
  }

  /// What the copies into the acquired stage complete on.
  TILEWIRE_DEVICE u32 filling() const { return full(stage_); }

  TILEWIRE_DEVICE void advance() {
    if (++stage_ == kStages) {
      stage_ = 0;
      phase_ ^= 1;
    }
  }

  TILEWIRE_DEVICE u32 consumer_wait() {
    mbarrier_wait(full(stage_), phase_);
    const u32 address = data_ + stage_ * kBytes;
    advance();
    return address;
  }

  /// Frees the oldest stage that is held. Whole warps call it, or the one thread of a role.
  template <bool kWholeWarps = true>
  TILEWIRE_DEVICE void consumer_release() {
    if constexpr (kWholeWarps) sync_warp();
    if (!kWholeWarps || thread_index() % 32 == 0) mbarrier_arrive(empty(oldest_));
    if (++oldest_ == kStages) oldest_ = 0;
  }

  /// The role's `leader` hands over a value, and with it the order of its earlier accesses.
  template <class T = u32>
  TILEWIRE_DEVICE void send(bool leader, T value = 0) {
    const u32 address = producer_acquire(leader);
    if (leader) {
      store_shared(address, pack(&value));
      mbarrier_arrive(filling());
    }
    advance();
  }

  template <bool kWholeWarps, class T = u32>
  TILEWIRE_DEVICE T receive() {
    T value;
    unpack(&value, 0, load_shared<sizeof(T)>(consumer_wait()));
    consumer_release<kWholeWarps>();
    return value;
  }

 private:
  TILEWIRE_DEVICE u32 full(u32 stage) const { return barriers_ + 16 * stage; }
  TILEWIRE_DEVICE u32 empty(u32 stage) const { return full(stage) + 8; }

  u32 barriers_;
  u32 data_;
  u32 stage_ = 0;
  u32 phase_ = 0;
  u32 oldest_ = 0;
};

}  // namespace tilewire::device
