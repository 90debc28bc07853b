#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "cuda/compile.h"

namespace tilewire::runtime {

/// How the NVSHMEM in use comes into kernels.
cuda::Network nvshmem_linkage();

/// The link of one kernel, for the transport that NVSHMEM has when this is made.
class NvshmemLink {
 public:
  explicit NvshmemLink(const std::vector<std::string>& options);

  /// What, besides a kernel and its options, decides the result.
  [[nodiscard]] std::string key() const;

  /// From the LTO-IR that NVRTC made with `options` to a cubin. The result has no PTX.
  [[nodiscard]] cuda::Binary run(const std::string& lto_ir, const std::vector<std::string>& options,
                                 const std::atomic<bool>& cancelled) const;

 private:
  std::string source_;  // what is linked beside the kernel and the library
};

}  // namespace tilewire::runtime
