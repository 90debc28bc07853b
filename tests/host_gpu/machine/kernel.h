#pragma once

#include <string>

#include "host_gpu/instructions.h"
#include "image.h"

namespace host_gpu {

/// A loaded image. It is both the module and its one function, and is never unloaded.
class Kernel {
 public:
  /// Throws a `Fault` for what the emulated NVRTC did not make.
  explicit Kernel(const void* image);

  /// The lines of source that the calls from `frame` outwards stand on, each after a newline.
  [[nodiscard]] std::string trace(const void* frame) const;

  ImageHeader header;
  const Entry* entry = nullptr;
  u32 max_shared_bytes = 48 * 1024;
  bool knows_nvshmem = false;

 private:
  std::string source_;
  std::string object_;
};

}  // namespace host_gpu
