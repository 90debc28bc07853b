#pragma once

#include <cstdint>

namespace tilewire {

/// Calls `use(T{})` with the unsigned integer type of `width` bytes.
template <class Use>
auto for_width(int width, Use use) {
  if (width == 4) return use(std::uint32_t{});
  if (width == 2) return use(std::uint16_t{});
  return width == 8 ? use(std::uint64_t{}) : use(std::uint8_t{});
}

}  // namespace tilewire
