#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <unordered_map>

#include "ir/ir.h"

namespace tilewire::passes {

/// No count of an integer's low zero bits goes higher, so that 1 << count fits an `int`.
inline constexpr int kMostZeroBits = 30;

inline int zeros_of(std::uint64_t number) {
  return std::min(std::countr_zero(number), kMostZeroBits);
}

/// Carries what a launch knows of its arrays through views, branches and loops, and finds the
/// powers of two that divide integer scalars. Together they say which accesses can be 16 bytes
/// wide.
class Alignment {
 public:
  explicit Alignment(const ir::Kernel& kernel);

  [[nodiscard]] ir::ArrayFacts facts(const ir::Value* array) const;

  /// How many low bits of an integer scalar are surely zero.
  [[nodiscard]] int zero_bits(const ir::Value* scalar) const;

  /// For a `load` or `store` of a tile: its last axis that is longer than 1 and has unit stride.
  [[nodiscard]] std::optional<std::size_t> contiguous_axis(const ir::Op& access) const;

  /// Whether each row of `array` along `axis` starts at a multiple of 16 bytes.
  [[nodiscard]] bool rows_are_aligned(const ir::Value* array, std::size_t axis) const;

  /// The power of two, at most 16, that divides the address of each of the tile's contiguous rows.
  [[nodiscard]] int row_alignment(const ir::Op& access) const;

  /// For an access to a tile of `shape`, a bit for each axis along which it is not known to lie on
  /// the grid of such tiles. Only there can a tile start before its array and reach into it.
  [[nodiscard]] std::uint32_t off_grid_axes(const ir::Op& access, const ir::Shape& shape) const;

  /// Whether it may come from a `strided_view`, and so have other axes than its parameter.
  [[nodiscard]] bool has_own_layout(const ir::Value* array) const;

 private:
  struct Known {
    ir::ArrayFacts facts;
    int zero_bits = 0;
    bool has_own_layout = false;

    bool operator==(const Known&) const = default;
  };

  [[nodiscard]] Known derive(const ir::Op& op) const;
  [[nodiscard]] Known derive_strided_view(const ir::Op& op) const;

  std::unordered_map<const ir::Value*, Known> known_;
};

/// The tile that a `load` gives or a `store` takes.
ir::Value* accessed_tile(const ir::Op& access);

}  // namespace tilewire::passes
