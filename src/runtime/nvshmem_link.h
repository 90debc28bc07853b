#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "cuda/compile.h"

namespace tilewire::runtime {

/// How the NVSHMEM in use comes into kernels.
cuda::Network nvshmem_linkage();

/// What, besides a kernel and its options, decides the result of a link.
const std::string& link_toolchain();

/// From the LTO-IR that NVRTC made with `options` to a cubin. The result has no PTX.
cuda::Binary link_with_nvshmem(const std::string& lto_ir, const std::vector<std::string>& options,
                               const std::atomic<bool>& cancelled);

}  // namespace tilewire::runtime
