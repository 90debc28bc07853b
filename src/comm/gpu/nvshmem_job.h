#pragma once

#include "comm/team.h"
#include "driver/gpu.h"

namespace tilewire::comm {

/// Collective, among processes: starts NVSHMEM unless it runs already, and gives its number for
/// each PE. It runs until the process ends, on the GPU and among the processes that it first had.
/// If it cannot serve this world, this throws on all.
std::vector<int> join_nvshmem(const Team& everyone, const driver::Gpu& gpu);

}  // namespace tilewire::comm
