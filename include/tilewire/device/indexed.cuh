#pragma once

#include "tilewire/device/abi.h"

/// Vectors of a gather or a scatter: elements whose indices along one axis count up from `first`.
namespace tilewire::device {

/// Whether the vector is aligned, and lies wholly inside the extent or wholly outside.
template <int kElements, class At, class Index>
TILEWIRE_DEVICE bool starts_whole_vector(At first, Index extent) {
  const bool cut = extent % kElements != 0 && static_cast<i64>(first) == (extent & -kElements);
  return (first & (kElements - 1)) == 0 && !cut;
}

/// How many of a vector's 16 bytes lie inside the extent, given that its first element does.
template <int kElementBytes, class At, class Index>
TILEWIRE_DEVICE u32 bytes_inside(At first, Index extent) {
  const Index room = extent - static_cast<Index>(first);
  return room < 16 / kElementBytes ? static_cast<u32>(room) * kElementBytes : 16;
}

}  // namespace tilewire::device
