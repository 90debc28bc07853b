#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "tilewire/dtype.h"
#include "tilewire/place.h"

namespace tilewire {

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
