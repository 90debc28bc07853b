#pragma once

#include <optional>
#include <string>

#include "driver/nvshmem.h"

namespace tilewire::runtime {

/// CUDA C++ that, linked before NVSHMEM's LTO-IR, keeps out the code that cannot run in a job with
/// that transport. ptxas would take up to 20 s over it.
std::string nvshmem_pruning(std::optional<driver::DeviceTransport> transport);

}  // namespace tilewire::runtime
