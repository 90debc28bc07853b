#include <algorithm>
#include <numeric>
#include <span>
#include <utility>

#include "ir/builder/fail.h"
#include "ir/builder/operations.h"

namespace tilewire::ir::build {
namespace {

void require_scalar(const Operand& x, std::string_view role) {
  if (!x.type.is_scalar()) fail_type("Expected a scalar as {}, but got {}", role, describe(x));
}

Operand concatenate(Builder& builder, std::span<const Operand> elements) {
  const auto equals_first = [&](const Operand& other) { return same_value(elements[0], other); };
  if (std::ranges::all_of(elements, equals_first)) {
    return stretch(builder, elements[0], {std::ssize(elements)}, "an element");
  }
  const std::size_t half = elements.size() / 2;
  return cat(
      builder,
      {concatenate(builder, elements.first(half)), concatenate(builder, elements.last(half))}, 0);
}

/// The operands of `extract` or `insert` for the part of `x` that has `shape`.
Operands sub_tile(Builder& builder, const Operand& x, const Operands& index, const Shape& shape) {
  if (shape.size() != x.shape().size() || index.size() != shape.size()) {
    fail_type("A part of a tile of shape {} needs {} indices and extents, but got {} and {}",
              describe(x.shape()), x.rank(), index.size(), describe(shape));
  }
  Operands operands{x};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const std::int64_t parts = x.shape()[axis] / shape[axis];
    if (parts == 0) {
      fail_type("The shape {} does not divide the tile's {}", describe(shape), describe(x.shape()));
    }
    require_integer_scalar(index[axis], "an index");
    if (const auto at = index[axis].integer(); at && (*at < 0 || *at >= parts)) {
      fail_type("The index {} is out of range: axis {} holds {} parts of extent {}", describe(*at),
                axis, parts, shape[axis]);
    }
    operands.push_back(convert(builder, index[axis], DType::int32));
  }
  return operands;
}

Operand repack(Builder& builder, const Operand& x, DType dtype) {
  if (x.dtype() == DType::bool_ || dtype == DType::bool_) {
    fail_type("bool_ has no bits to pack or unpack; use astype()");
  }
  const std::int64_t bits = x.type.size() * bit_width(x.dtype());
  if (bits % bit_width(dtype) != 0) {
    fail_type("The {} bits of {} are not a whole number of {}", bits, describe(x), name(dtype));
  }
  const Operand flat = with_shape(builder, x, {x.type.size()});
  if (bit_width(dtype) == bit_width(x.dtype())) return bitcast(builder, flat, dtype);
  return builder.emit(OpCode::repack, {flat}, Type::tile(dtype, {bits / bit_width(dtype)}));
}

}  // namespace

Operand full(Builder& builder, const Shape& shape, const Operand& value, DType dtype) {
  check_shape(shape);
  require_scalar(value, "the fill value");
  return stretch(builder, convert(builder, value, dtype), shape, "the fill value");
}

Operand arange(Builder& builder, std::int64_t size, DType dtype, const Operand& start,
               const Operand& step) {
  require_scalar(start, "the start");
  require_scalar(step, "the step");
  // Narrow floats cannot count far, so they are computed in float32 and rounded once.
  DType working = dtype == DType::bool_ ? DType::int32 : dtype;
  if (is_float(dtype) && dtype != DType::float64) working = DType::float32;
  Operand result =
      convert(builder, builder.emit(OpCode::iota, {}, Type::tile(DType::int32, {size})), working);
  if (step.integer() != 1) {
    result = binary(builder, OpCode::mul, result, astype(builder, step, working, {}));
  }
  if (start.integer() != 0) {
    result = binary(builder, OpCode::add, result, astype(builder, start, working, {}));
  }
  return convert(builder, result, dtype);
}

Operand astile(Builder& builder, const Operands& elements, const Shape& shape, DType dtype) {
  check_shape(shape);
  if (std::ssize(elements) != element_count(shape)) {
    fail_type("{} elements cannot fill the shape {}", elements.size(), describe(shape));
  }
  Operands converted;
  for (const Operand& element : elements) {
    require_scalar(element, "an element");
    converted.push_back(convert(builder, element, dtype));
  }
  return shape.empty() ? converted[0] : with_shape(builder, concatenate(builder, converted), shape);
}

Operand reshape(Builder& builder, const Operand& x, Shape shape) {
  require_tile(x, "the value to reshape");
  const Shape asked = shape;
  if (std::ranges::count(shape, -1) > 1) fail_type("{} has more than one -1", describe(shape));
  const auto unknown = std::ranges::find(shape, -1);
  if (unknown != shape.end()) *unknown = 1;
  check_shape(shape);
  if (unknown != shape.end()) *unknown = x.type.size() / element_count(shape);
  if (element_count(shape) != x.type.size()) {
    fail_type("Cannot reshape {} to {}: the numbers of elements differ", describe(x.shape()),
              describe(asked));
  }
  return with_shape(builder, x, shape);
}

Operand broadcast_to(Builder& builder, const Operand& x, const Shape& shape) {
  check_shape(shape);
  return stretch(builder, x, shape, "the tile");
}

Operand expand_dims(Builder& builder, const Operand& x, std::int64_t axis) {
  require_tile(x, "the value to expand");
  Shape shape = x.shape();
  shape.insert(shape.begin() + normalise_axis(axis, x.rank() + 1), 1);
  return with_shape(builder, x, shape);
}

Operand permute(Builder& builder, const Operand& x, const Axes& axes) {
  require_tile(x, "the value to permute");
  const Axes order = permutation(axes, x.rank());
  if (std::ranges::is_sorted(order)) return x;
  Shape shape;
  for (const std::int64_t axis : order) shape.push_back(x.shape()[axis]);
  return builder.emit(OpCode::permute, {x}, Type::tile(x.dtype(), shape),
                      {{Attr::axes, AttrValue{order}}});
}

Operand transpose(Builder& builder, const Operand& x, std::int64_t axis0, std::int64_t axis1) {
  Axes axes(x.rank());
  std::iota(axes.begin(), axes.end(), 0);
  std::swap(axes[normalise_axis(axis0, x.rank())], axes[normalise_axis(axis1, x.rank())]);
  return permute(builder, x, axes);
}

Operand cat(Builder& builder, const Operands& tiles, std::int64_t axis) {
  if (tiles.empty() || tiles.size() > 2) {
    fail_type("Expected one or two tiles to concatenate, but got {}", tiles.size());
  }
  require_tile(tiles[0], "the value to concatenate");
  const int along = normalise_axis(axis, tiles[0].rank());
  if (tiles.size() == 1) return tiles[0];
  if (tiles[0].type != tiles[1].type) {
    fail_type("Tiles to concatenate must have one dtype and shape, but got {} and {}",
              describe(tiles[0]), describe(tiles[1]));
  }
  Type type = tiles[0].type;
  type.shape[along] *= 2;
  return builder.emit(OpCode::cat, tiles, type, {{Attr::axis, along}});
}

Operand extract(Builder& builder, const Operand& x, const Operands& index, const Shape& shape) {
  require_tile(x, "the value to extract from");
  check_shape(shape);
  const Shape part = shape.empty() ? Shape(x.rank(), 1) : shape;
  const Operands operands = sub_tile(builder, x, index, part);
  if (part == x.shape()) return with_shape(builder, x, shape);
  return with_shape(builder, builder.emit(OpCode::extract, operands, Type::tile(x.dtype(), part)),
                    shape);
}

Operand insert(Builder& builder, const Operand& x, const Operands& index, const Operand& value) {
  require_tile(x, "the value to insert into");
  require_tile(value, "the value to insert");
  if (!value.loose && value.dtype() != x.dtype()) {
    fail_type("Cannot insert {} into a tile of {}; convert it with astype()", name(value.dtype()),
              name(x.dtype()));
  }
  Operand part = cast_implicitly(builder, value, x.dtype(), "the value to insert");
  if (part.rank() == 0) part = with_shape(builder, part, Shape(x.rank(), 1));
  Operands operands = sub_tile(builder, x, index, part.shape());
  if (part.shape() == x.shape()) return part;
  operands.push_back(part);
  return builder.emit(OpCode::insert, operands, x.type);
}

Operand pack_to_bytes(Builder& builder, const Operand& x) {
  require_tile(x, "the value to pack");
  return repack(builder, x, DType::uint8);
}

Operand unpack_from_bytes(Builder& builder, const Operand& x, DType dtype) {
  if (!x.type.is_tile() || x.rank() != 1 || x.dtype() != DType::uint8) {
    fail_type("Expected a 1-D tile of uint8 to unpack, but got {}", describe(x));
  }
  return repack(builder, x, dtype);
}

}  // namespace tilewire::ir::build
