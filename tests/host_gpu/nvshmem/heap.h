#pragma once

#include <cstddef>

/// The emulated NVSHMEM. The heaps of a job's PEs lie in one memory file, which each process maps
/// whole. Kernels can load and store only those of the PEs with the same host name.
namespace host_gpu::nvshmem {

bool is_mapped(int pe);

/// Where a symmetric address is on `pe`. It faults unless the bytes have been allocated.
void* copy_on(int pe, const void* address, std::size_t bytes);

}  // namespace host_gpu::nvshmem
