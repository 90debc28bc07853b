#pragma once

#include "tilewire/device/thread_ptx.cuh"

/// Two warpgroups issue their products by turns, so that one computes while the other has the
/// tensor cores. Each waits at a barrier of its own, at which the other only arrives. `thread` is
/// below 256.
namespace tilewire::device {

enum : u32 { kFirstTurnBarrier = 3 };

TILEWIRE_DEVICE void take_turn(u32 thread) { sync_threads(kFirstTurnBarrier + thread / 128, 256); }

TILEWIRE_DEVICE void pass_turn(u32 thread) {
  arrive_at_barrier(kFirstTurnBarrier + 1 - thread / 128, 256);
}

/// Gives the first warpgroup the first turn, once in a kernel.
TILEWIRE_DEVICE void open_turns(u32 thread) {
  if (thread >= 128) pass_turn(thread);
}

}  // namespace tilewire::device
