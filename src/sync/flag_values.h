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

/// Compares the wrapping difference with zero, so that a counter may overflow.
inline bool flag_passes(std::int64_t seen, ir::Compare compare, std::int64_t awaited, int width) {
  const std::int64_t excess = wrapped(static_cast<std::uint64_t>(seen) - awaited, width);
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
