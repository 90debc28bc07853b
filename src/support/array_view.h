#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "tilewire/dtype.h"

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

/// Someone else's strided array.
struct ArrayView {
  std::byte* data = nullptr;
  DType dtype{};
  Device device;
  bool read_only = false;
  std::span<const std::int64_t> shape;
  std::span<const std::int64_t> strides;  // in elements
};

}  // namespace tilewire
