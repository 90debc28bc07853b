#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "support/array_view.h"

namespace tilewire {

/// A run of addresses.
struct Extent {
  std::byte* start = nullptr;
  std::size_t bytes = 0;
};

/// In bytes, between any two addresses.
inline std::int64_t distance(const std::byte* from, const std::byte* to) {
  return reinterpret_cast<std::intptr_t>(to) - reinterpret_cast<std::intptr_t>(from);
}

/// From a view's lowest byte to its highest. An empty view has no bytes, and starts at its data.
Extent extent_of(const ArrayView& view);

/// Calls `copy(address, bytes)` for each unbroken run of a view's elements, in row-major order.
void for_each_run(const ArrayView& view, const std::function<void(std::byte*, std::size_t)>& copy);

}  // namespace tilewire
