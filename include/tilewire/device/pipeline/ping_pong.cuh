#pragma once

#include "tilewire/device/ptx/thread.cuh"

/// Two warpgroups ping-pong: one issues its products while the other computes on its results. Each
/// waits at a named barrier of its own, at which the other only arrives. `thread` is below 256.
namespace tilewire::device {

/// The last two, since the roles count theirs from 1.
enum : u32 { kFirstPingPongBarrier = 14 };

TILEWIRE_DEVICE void ping_pong_wait(u32 thread) {
  sync_threads(kFirstPingPongBarrier + thread / 128, 256);
}

TILEWIRE_DEVICE void ping_pong_arrive(u32 thread) {
  arrive_at_barrier(kFirstPingPongBarrier + 1 - thread / 128, 256);
}

/// Lets the first warpgroup go first, once in a kernel.
TILEWIRE_DEVICE void ping_pong_start(u32 thread) {
  if (thread >= 128) ping_pong_arrive(thread);
}

}  // namespace tilewire::device
