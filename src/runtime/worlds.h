#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "comm/world.h"
#include "cpu/debug_options.h"
#include "tilewire/error.h"

namespace tilewire::runtime {

/// A world for kernels of this runtime, on the GPU or on the CPU. `host_line` is as in
/// `comm::make_examined_world`.
std::shared_ptr<comm::World> make_world(bool on_gpu, int n_pes, double timeout_seconds,
                                        cpu::DebugOptions debug = {},
                                        std::function<Location()> host_line = {});

/// A world on GPUs, for PEs that are threads or processes.
std::shared_ptr<comm::World> make_gpu_world(std::unique_ptr<comm::Rendezvous> rendezvous,
                                            std::optional<std::uint64_t> delay_seed = {});

}  // namespace tilewire::runtime
