#pragma once

#include <cstddef>

/// Device memory and pinned memory are both the host's. The machine knows each allocation to the
/// byte, and a kernel may touch nothing else.
namespace host_gpu::global_memory {

/// Null if there is no room. The contents are poison.
void* allocate(std::size_t bytes);
/// False unless `allocate` gave this address.
bool release(void* address);
bool contains(const void* address, std::size_t bytes);

/// Faults unless the bytes lie in one allocation. Only the device's thread calls it.
void check(const char* access, const void* address, std::size_t bytes);

}  // namespace host_gpu::global_memory
