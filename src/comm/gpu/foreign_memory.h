#pragma once

#include "comm/heap/allocator.h"
#include "driver/gpu.h"

namespace tilewire::comm {

/// Collective, among processes: maps the buffers that the other members have from some other
/// library, and gives where each starts, in the team's order. If one cannot be mapped it throws on
/// all, with the reason.
///
/// PyTorch's symmetric memory, NVSHMEM's heap and `ncclMemAlloc` all come from `cuMemCreate`, so
/// the driver can be asked for the handles behind an address, and no library need be known. The
/// PE's own entry is null: its kernels keep the library's address, since two addresses for one
/// location would need a proxy fence between them.
Copies map_foreign_memory(const Team& team, const std::string& call, driver::Gpu& gpu, Extent mine);

}  // namespace tilewire::comm
