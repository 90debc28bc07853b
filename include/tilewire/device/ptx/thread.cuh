#pragma once

#include "tilewire/device/abi.h"

#ifndef __CUDACC_RTC__
// The driver provides it, and only NVRTC declares it.
extern "C" __device__ void __assertfail(const char*, const char*, unsigned, const char*,
                                        decltype(sizeof(0)));
#endif

/// Threads, warps and CTAs. A CTA is one-dimensional.
namespace tilewire::device {

extern __shared__ __align__(1024) char dynamic_shared_memory[];

TILEWIRE_DEVICE u32 thread_index() { return threadIdx.x; }

template <int kAxis>
TILEWIRE_DEVICE u32 cta_index() {
  return kAxis == 0 ? blockIdx.x : kAxis == 1 ? blockIdx.y : blockIdx.z;
}

/// The launch's extent along x.
TILEWIRE_DEVICE u32 cta_count() { return gridDim.x; }

/// Where dynamic shared memory starts, a multiple of 1024. Shared addresses are 32-bit numbers.
TILEWIRE_DEVICE u32 shared_base() {
  return static_cast<u32>(__cvta_generic_to_shared(dynamic_shared_memory));
}

/// Named barrier `id` (0 to 15) among `threads` threads, in whole warps. Orders their accesses.
TILEWIRE_DEVICE void sync_threads(u32 id, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// Counts this warp among the barrier's `threads`, and goes on at once.
TILEWIRE_DEVICE void arrive_at_barrier(u32 id, u32 threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// `sync_threads`, which also tells every thread whether any had `predicate` true.
TILEWIRE_DEVICE bool sync_threads_any(u32 id, u32 threads, bool predicate) {
  u32 any;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(id), "r"(threads), "r"(static_cast<u32>(predicate))
      : "memory");
  return any != 0;
}

TILEWIRE_DEVICE void sync_warp() { __syncwarp(); }

/// sm_90: true in one lane of the warp, all of which calls it. ptxas then knows that a branch on it
/// has one thread, and issues TMA from the uniform registers with no loop over lanes.
TILEWIRE_DEVICE bool elect_lane() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

/// The `value` of the lane whose number is ours XOR `lanes`. The whole warp calls these two.
TILEWIRE_DEVICE u32 shuffle_xor_word(u32 value, u32 lanes) {
  return __shfl_xor_sync(~0U, value, lanes);
}

TILEWIRE_DEVICE u32 shuffle_word(u32 value, u32 lane) { return __shfl_sync(~0U, value, lane); }

/// Whether `predicate` holds in every lane. The whole warp calls it.
TILEWIRE_DEVICE bool all_lanes(bool predicate) { return __all_sync(~0U, predicate) != 0; }

/// A whole warpgroup gives registers back, or waits until it can take more. sm_90a only.
template <int kRegisters>
TILEWIRE_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
TILEWIRE_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// The same integer, but nothing that is computed from it can move to before this point.
template <class T>
TILEWIRE_DEVICE T opaque(T x) {
  if constexpr (sizeof(T) == 4) {
    asm volatile("" : "+r"(x));
  } else {
    asm volatile("" : "+l"(x));
  }
  return x;
}

TILEWIRE_DEVICE u64 now_ns() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

/// Programmatic dependent launch. Before sm_90 launches never overlap, so these do nothing.
TILEWIRE_DEVICE void await_previous_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

TILEWIRE_DEVICE void launch_next_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// C's `printf`, with at most 32 arguments.
template <class... Arguments>
TILEWIRE_DEVICE void print(const char* format, Arguments... arguments) {
  printf(format, arguments...);
}

/// Fails the launch, and with it the CUDA context. What was printed still reaches the host.
TILEWIRE_DEVICE void fail_launch(const char* message, const char* file, u32 line,
                                 const char* function) {
  __assertfail(message, file, line, function, 1);
}

/// The same with no message, and so with no call.
TILEWIRE_DEVICE void trap() { asm volatile("trap;"); }

}  // namespace tilewire::device
