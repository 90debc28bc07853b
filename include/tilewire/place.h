#pragma once

#include <string>

namespace tilewire {

/// The host, or one GPU.
struct Device {
  int gpu = -1;  // its ordinal; negative for the host

  [[nodiscard]] bool is_gpu() const { return gpu >= 0; }
  [[nodiscard]] std::string name() const {
    return is_gpu() ? "cuda:" + std::to_string(gpu) : "cpu";
  }

  bool operator==(const Device&) const = default;
};

/// A `cudaStream_t` or a `CUstream`. The CPU ignores it.
using Stream = void*;

}  // namespace tilewire
