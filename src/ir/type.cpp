#include "ir/type.h"

#include <bit>
#include <utility>

namespace tilewire::ir {

std::int64_t element_count(const Shape& shape) {
  std::int64_t count = 1;
  for (const std::int64_t extent : shape) count *= extent;
  return count;
}

bool is_tile_shape(const Shape& shape) {
  std::int64_t size = 1;
  for (const std::int64_t extent : shape) {
    if (extent < 1 || extent > kMaxTileElements / size || (extent & (extent - 1)) != 0)
      return false;
    size *= extent;
  }
  return std::ssize(shape) <= kMaxRank;
}

std::int64_t rows_for(int members) { return std::bit_ceil(static_cast<unsigned>(members)); }

Type Type::tile(DType dtype, Shape shape) {
  Type type;
  type.dtype = dtype;
  type.shape = std::move(shape);
  return type;
}

Type Type::array(DType dtype, int rank, DType index_dtype) {
  Type type;
  type.kind = Kind::array;
  type.dtype = dtype;
  type.rank = rank;
  type.index_dtype = index_dtype;
  return type;
}

Type Type::list(DType dtype, int rank, DType index_dtype) {
  Type type = array(dtype, rank, index_dtype);
  type.kind = Kind::list;
  return type;
}

Type Type::shared(DType dtype, Shape shape, LinearMap offsets) {
  Type type = tile(dtype, std::move(shape));
  type.kind = Kind::shared;
  type.offsets = std::move(offsets);
  return type;
}

Type Type::team(int members) {
  Type type;
  type.kind = Kind::team;
  type.members = members;
  return type;
}

Type Type::channel() {
  Type type;
  type.kind = Kind::channel;
  return type;
}

Type Type::with_dtype(DType other) const {
  Type type = *this;
  type.dtype = other;
  return type;
}

}  // namespace tilewire::ir
