#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <unordered_map>
#include <vector>

#include "cuda/compile.h"
#include "ir/ir.h"
#include "passes/alignment.h"

/// Finds the elements of a gather, a scatter or an atomic that are neighbours in memory.
///
/// An integer tile is a base plus a known step for some bits of the element number. In
/// `rows[:, None] * 64 + arange(4)`, bits 0 and 1 have the steps 1 and 2. The bits of the row have
/// none, and go into the base, which is known to be a multiple of 64. Steps follow their bits
/// through reshapes, permutations and broadcasts, just as layouts do.
namespace tilewire::cuda {

/// Elements of an indexed access whose addresses follow one another.
struct Run {
  std::size_t axis = 0;  // of the array
  ir::LinearMap bits;    // of the element number, which step 1, 2, 4... along that axis alone
  int vector = 1;        // how many fit an access, if the first one's index is a multiple of that
  bool aligned = false;  // that index is known to be one
  bool masked_as_one = false;  // the mask is known to be the same for all of a vector
};

class IndexPatterns {
 public:
  struct Pattern {
    std::vector<std::optional<std::uint64_t>> steps;  // they wrap, as the tile's integers do
    int zero_bits = 0;                                // of the base

    bool operator==(const Pattern&) const = default;
  };

  IndexPatterns(const ir::Kernel& kernel, const passes::Alignment& alignment);

  /// It has no bits if no two elements are known to be neighbours.
  [[nodiscard]] Run run_of(const ir::Op& access) const;

  /// The box of the array whose elements it takes in row-major order, with no mask; if it does.
  [[nodiscard]] std::optional<ir::Shape> box_of(const ir::Op& access) const;

 private:
  [[nodiscard]] Pattern of(const ir::Value* tile) const;
  [[nodiscard]] Pattern derive(const ir::Op& op) const;
  [[nodiscard]] Run run_along(const ir::Op& access, std::size_t axis) const;

  const passes::Alignment& alignment_;
  std::unordered_map<const ir::Value*, Pattern> patterns_;
};

/// A gather, a scatter or an atomic.
bool is_indexed(const ir::Op& op);

/// Whether an indexed access can move a vector at a time. Of the atomics, only Hopper's relaxed
/// addition of floats can, and it gives no result.
bool moves_vectors(const ir::Op& access, bool result_is_used, const Target& target);

inline ir::Value* mask_of(const ir::Op& access) {
  return access.operands[1 + access.operands[0]->type.rank];
}

/// The `constant` that fills `tile`, through any change of shape; null if there is none.
const ir::Op* constant_of(const ir::Value* tile);

/// Whether every bit of every element is known to be zero.
bool is_zero(const ir::Value* tile);

}  // namespace tilewire::cuda
