#pragma once

#include "comm/gpu/gpu_allocator.h"

namespace tilewire::comm {

struct LinkOptions {
  /// Use multicast objects where the driver offers them.
  bool multicast = true;
  /// Otherwise processes reach each other through NVSHMEM alone, as if each were on its own
  /// machine.
  bool maps_peers = true;
  /// See `NvshmemAllocator`.
  std::size_t team_heap_bytes = 0;
};

/// How one PE's GPU reaches the others'. Every PE of a world comes to the same answers.
struct Links {
  std::unique_ptr<GpuAllocator> allocator;
  int smallest_sm_count = 0;
  bool is_on_one_gpu = false;
};

/// Collective: finds the best way that works among all PEs, or throws on all, with the reason why
/// each way does not. This PE has the SMs of `gpu` that serve `stream`.
Links find_links(const Team& everyone, driver::Gpu& gpu, driver::Stream stream,
                 const LinkOptions& options);

/// Whether two GPUs of this process can run atomics on each other's memory.
bool are_linked(int gpu, int other);

}  // namespace tilewire::comm
