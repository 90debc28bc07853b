#pragma once

#include <bit>
#include <cstdint>
#include <vector>

#include "ir/ir.h"

/// Axes as runs of bits in a tile's row-major element number; see ir/layout.h.
namespace tilewire::cuda {

/// The most that a thread loads or stores at once.
inline constexpr int kVectorBytes = 16;

inline int log2_of(std::int64_t power) {
  return std::countr_zero(static_cast<std::uint64_t>(power));
}

/// The element number's bits that belong to `axis`, lowest first.
ir::LinearMap axis_bits(const ir::Shape& shape, std::size_t axis);

/// From an element number to its coordinate along `axis`.
ir::LinearMap coordinate_map(const ir::Shape& shape, std::size_t axis);

/// Numbers what is left of `size` elements once the bits of `dropped` are gone.
ir::LinearMap dropping(std::int64_t size, std::uint32_t dropped);

/// For a reshape, permute or broadcast: from the result's element number to the operand's.
ir::LinearMap source_map(const ir::Op& op);

/// The inverse of a map that only moves bits.
ir::LinearMap inverse(const ir::LinearMap& map);

/// The bits that a `reduce` or a `scan` runs over.
std::uint32_t combined_bits(const ir::Op& op);

/// The bits of a map's input whose entries lie within `bits`, as entries: {1, 4} for bits 0 and 2.
ir::LinearMap inputs_within(const ir::LinearMap& map, std::uint32_t bits);

/// Entries `first` to before `last`, as far as there are any.
ir::LinearMap entries(const ir::LinearMap& map, int first, int last = 32);

ir::LinearMap operator+(ir::LinearMap left, const ir::LinearMap& right);

/// The entries of `map` that are not in `removed`.
ir::LinearMap operator-(ir::LinearMap map, const ir::LinearMap& removed);

}  // namespace tilewire::cuda
