#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "comm/gpu/nvshmem_world.h"
#include "cpu/debug_options.h"
#include "tilewire/error.h"

namespace tilewire::runtime {

/// A world of threads, on the GPU or on the CPU. `host_line` is as in
/// `make_checked_world`.
std::shared_ptr<comm::World> make_world(bool on_gpu, int n_pes, double timeout_seconds,
                                        cpu::DebugOptions debug = {},
                                        std::function<Location()> host_line = {});

/// A world in which this process is one PE. `delay_seed` is for GPUs.
std::shared_ptr<comm::World> make_process_world(std::unique_ptr<sync::Rendezvous> processes,
                                                bool on_gpu,
                                                std::optional<std::uint64_t> delay_seed);

/// The world of the PEs of NVSHMEM, which the program has started on `gpu`; null if it has not.
/// With no `gpu`, that is the one of an earlier call, or else the current one.
comm::NvshmemWorld* nvshmem_world(std::optional<int> gpu);

/// If the process has joined that world: waits for its GPU, and throws what a kernel has reported
/// and no launch has thrown.
void leave_nvshmem_world(bool ends_nvshmem);

}  // namespace tilewire::runtime
