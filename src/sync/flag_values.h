#pragma once

#include <cstdint>

#include "ir/attributes.h"

/// The arithmetic of a flag of `width` bytes, on which a wait and the checker must agree.
namespace tilewire::sync {

/// The low bytes of `bits`, extended by their sign.
inline std::int64_t wrapped(std::uint64_t bits, int width) {
  const int spare = 64 - 8 * width;
  return static_cast<std::int64_t>(bits << spare) >> spare;
}

inline bool flag_passes(std::int64_t seen, ir::Compare compare, std::int64_t awaited, int width,
                        ir::FlagOrdering ordering = ir::FlagOrdering::wrapping) {
  std::int64_t excess = wrapped(static_cast<std::uint64_t>(seen) - awaited, width);
  if (ordering != ir::FlagOrdering::wrapping && excess != 0) {
    const std::int64_t x = wrapped(seen, width);
    const std::int64_t y = wrapped(awaited, width);
    const bool is_reversed = ordering == ir::FlagOrdering::as_unsigned && (x < 0) != (y < 0);
    excess = (x > y) != is_reversed ? 1 : -1;
  }
  switch (compare) {
    case ir::Compare::ge: return excess >= 0;
    case ir::Compare::gt: return excess > 0;
    case ir::Compare::le: return excess <= 0;
    case ir::Compare::lt: return excess < 0;
    case ir::Compare::eq: return excess == 0;
    case ir::Compare::ne: break;
  }
  return excess != 0;
}

}  // namespace tilewire::sync
