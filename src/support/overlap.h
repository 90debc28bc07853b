#pragma once

#include "support/array_view.h"

/// Whether strided arrays share memory, from their addresses alone. Both tests may say yes where
/// they cannot tell cheaply, and never say no wrongly.
namespace tilewire {

/// The addresses of a view's lowest byte and of the one after its highest; equal if it is empty.
struct ByteRange {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
};

ByteRange byte_range(const ArrayView& view);

/// Views that only interleave, such as the columns of one matrix, do not overlap.
bool may_overlap(const ArrayView& a, const ArrayView& b);

/// Whether two indices may name one element, as in a broadcast or a sliding window.
bool may_overlap_itself(const ArrayView& view);

}  // namespace tilewire
