#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ir/layout.h"
#include "tilewire/dtype.h"

namespace tilewire::ir {

/// A tile's extents, each a power of two. A scalar has none.
using Shape = std::vector<std::int64_t>;

std::int64_t element_count(const Shape& shape);

/// The limits of a tile and of an array, which the builder and the verifier both hold.
inline constexpr std::int64_t kMaxTileElements = std::int64_t{1} << 20;
inline constexpr int kMaxRank = 32;
inline constexpr int kMaxMembers = 1 << 16;

/// Whether each extent is a power of two, and the limits hold.
bool is_tile_shape(const Shape& shape);

/// The extent of an axis with an entry for each of `members` PEs.
std::int64_t rows_for(int members);

struct Type {
  enum class Kind : std::uint8_t {
    tile,
    array,
    list,     // of arrays
    team,     // some of the world's PEs
    shared,   // a tile in a GPU's shared memory
    channel,  // stages of shared memory that one warp role fills and another reads
  };

  Kind kind = Kind::tile;
  DType dtype = DType::int32;        // all kinds but team and channel
  Shape shape;                       // tile, shared
  int rank = 0;                      // array, list
  DType index_dtype = DType::int32;  // array, list: of the extents and strides; int32 or int64
  int members = 0;                   // team
  std::optional<Layout> layout;      // tile, once the CUDA back end has chosen one
  LinearMap offsets;                 // shared: from element number to byte offset

  static Type tile(DType dtype, Shape shape);
  static Type scalar(DType dtype) { return tile(dtype, {}); }
  static Type array(DType dtype, int rank, DType index_dtype = DType::int32);
  static Type list(DType dtype, int rank, DType index_dtype = DType::int32);
  static Type shared(DType dtype, Shape shape, LinearMap offsets);
  static Type team(int members);
  static Type channel();

  [[nodiscard]] bool is_tile() const { return kind == Kind::tile; }
  [[nodiscard]] bool is_scalar() const { return is_tile() && shape.empty(); }
  [[nodiscard]] bool is_array() const { return kind == Kind::array; }
  [[nodiscard]] bool is_team() const { return kind == Kind::team; }
  [[nodiscard]] std::int64_t size() const { return element_count(shape); }
  [[nodiscard]] Type with_dtype(DType other) const;

  bool operator==(const Type&) const = default;
};

}  // namespace tilewire::ir
