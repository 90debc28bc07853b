#pragma once

#include "tilewire/device/ptx/memory.cuh"
#include "tilewire/device/ptx/thread.cuh"

/// Who makes a call, and how far it must reach.
namespace tilewire::device {

/// Threads that make a call together, with equal arguments. They start at a multiple of their
/// number, and if they are several warps they meet at the named barrier `kBarrier`.
template <u32 kThreads, u32 kBarrier = 0>
struct Group {
  static_assert(kThreads == 1 || kThreads % 32 == 0);
  enum : u32 { kSize = kThreads };

  TILEWIRE_DEVICE static u32 thread() { return thread_index() % kThreads; }

  TILEWIRE_DEVICE static void sync() {
    if constexpr (kThreads == 32) sync_warp();
    if constexpr (kThreads > 32) sync_threads(kBarrier, kThreads);
  }

  /// Each thread that `takes_part` repeats `step` until that returns true. Whole warps call this,
  /// and leave together: lanes that left a spin early would be let run on, and ptxas 13.0 has them
  /// overwrite uniform registers that the spinning lanes still read.
  template <class Step>
  TILEWIRE_DEVICE static void spin(bool takes_part, Step step) {
    bool is_done = !takes_part;
    do {
      if (!is_done) is_done = step();
    } while (!(kThreads == 1 ? is_done : all_lanes(is_done)));
  }

  /// Whether one of a few looks succeeds in every lane. Whole warps call this, before a `spin`: PEs
  /// that are in step meet so soon that the spin's checks for failure would add up to a tenth.
  template <class Look>
  TILEWIRE_DEVICE static bool succeeds_soon(Look look) {
    constexpr int kLooks = 8;
#pragma unroll 1
    for (int i = 0; i < kLooks; ++i) {
      const bool succeeds = look();
      if (kThreads == 1 ? succeeds : all_lanes(succeeds)) return true;
    }
    return false;
  }
};

using Thread = Group<1>;
using Warp = Group<32>;

/// What lies between the PEs.
enum class Fabric {
  one_gpu,   // nothing: they are partitions or streams of one GPU, in one process
  peers,     // NVLink or PCIe
  switched,  // an NVSwitch, so memory may have a multicast address; sm_90
  network,   // NVSHMEM, so addresses have tags; see network.cuh
};

TILEWIRE_DEVICE constexpr Scope scope_of(Fabric fabric) {
  return fabric == Fabric::one_gpu ? Scope::device : Scope::system;
}

}  // namespace tilewire::device
