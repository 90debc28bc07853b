#pragma once

#include "tilewire/device/ptx/cluster.cuh"
#include "tilewire/device/ptx/pipeline.cuh"
#include "tilewire/device/ptx/thread.cuh"
#include "tilewire/device/registers.cuh"

namespace tilewire::device {

/// Lets the producers of a cluster of two read a tile once, where both are about to load it.
///
/// Before a loop each sends the other `kWords` that decide what it will load, and where to. For a
/// load that they have in common, each then says when its stage is free, so the consumers need not
/// know of the cluster. Once either's block has no loops left, the other goes on alone until both
/// begin their next. One thread of the producer makes every call.
template <u32 kWords>
class ClusterPeer {
 public:
  static_assert(kWords % 4 == 0 && kWords <= 32);

  /// `state` is shared memory for two mbarriers, then two messages. A third message cannot be sent
  /// before the second's answer, which follows the reading of the first.
  TILEWIRE_DEVICE explicit ClusterPeer(u32 state) : state_(state) {}

  /// Before a `sync_cluster`.
  TILEWIRE_DEVICE void initialise() const {
    mbarrier_init(state_, 1);
    mbarrier_init(state_ + 8, 1);
    release_mbarriers();
  }

  /// Ends the last block. The next is one of `count`, or -1; the peer's differs in the low bit.
  TILEWIRE_DEVICE void begin_block(i32 block, u32 count) {
    differences({});
    in_step_ = has_cluster_peer() && block >= 0 && static_cast<u32>(block ^ 1) < count;
  }

  /// A bit for each load that the peer makes too: for which the two agree on every word that has
  /// a bit in its `kDecidingWords`.
  template <u32... kDecidingWords>
  TILEWIRE_DEVICE u32 common_loads(const u32 (&words)[kWords]) {
    const u32 differing = differences(words);
    u32 common = 0;
    u32 load = 0;
    ((common |= ((differing & kDecidingWords) == 0 ? 1U : 0U) << load++), ...);
    return common;
  }

  /// Says that this block's stage is free, and returns once the peer's is.
  TILEWIRE_DEVICE void await_stage() {
    const u32 barrier = state_ + exchanges_ % 2 * 8;
    arrive_in_cluster_peer(barrier);
    mbarrier_wait(barrier, exchanges_++ / 2 % 2);
  }

  /// Loads a tile's box number `box`. The two each multicast every other box of a tile that they
  /// share.
  template <int kRank>
  TILEWIRE_DEVICE void load(bool is_shared, u32 box, u32 destination, const TensorMap* map,
                            const i32 (&at)[kRank], u32 barrier) const {
    if (!is_shared) {
      tma_load(destination, map, at, barrier);
    } else if ((box + exchanges_ + cta_index<0>()) % 2 == 0) {
      tma_load_multicast(destination, map, at, barrier);
    }
  }

 private:
  /// A bit for each word in which the peer's message differs. The first word is never zero.
  TILEWIRE_DEVICE u32 differences(const u32 (&words)[kWords]) {
    if (!in_step_) return ~0U;
    const u32 barrier = state_ + exchanges_ % 2 * 8;
    const u32 message = state_ + 16 + exchanges_ % 2 * 4 * kWords;
#pragma unroll
    for (u32 i = 0; i < kWords; i += 4) store_in_cluster_peer(message + 4 * i, words + i, barrier);
    mbarrier_arrive_expecting(barrier, 4 * kWords);
    await_cluster_peer(barrier, exchanges_++ / 2 % 2);
    u32 differing = 0;
#pragma unroll
    for (u32 i = 0; i < kWords; i += 4) {
      const Bits<16> theirs = load_shared<16>(message + 4 * i);
      if (i == 0) in_step_ = theirs.words[0] != 0;
#pragma unroll
      for (u32 j = 0; j < 4; ++j) differing |= theirs.words[j] != words[i + j] ? 1U << (i + j) : 0;
    }
    return differing;
  }

  u32 state_;
  u32 exchanges_ = 0;
  bool in_step_ = false;
};

}  // namespace tilewire::device
