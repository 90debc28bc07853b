#include "ir/builder/fail.h"
#include "ir/builder/operations.h"

namespace tilewire::ir::build {
namespace {

/// Emits a `reduce` or a `scan` of tiles that have one shape.
Operands combine_along(Builder& builder, OpCode code, const Operands& tiles, int axis, bool reverse,
                       const Combiner& combine) {
  Shape shape = tiles[0].shape();
  if (code == OpCode::reduce) shape.erase(shape.begin() + axis);
  std::vector<Type> types;
  for (const Operand& tile : tiles) types.push_back(Type::tile(tile.dtype(), shape));
  Op& op = builder.add(code, tiles, types, {{Attr::axis, axis}, {Attr::reverse, reverse}});

  Region& region = op.add_region();
  Operands scalars;
  for (std::size_t i = 0; i < 2 * tiles.size(); ++i) {
    const Type type = Type::scalar(tiles[i % tiles.size()].dtype());
    scalars.push_back(builder.operand_for(region.add_argument(type)));
  }
  builder.move_to(region);
  const Operands combined = combine(scalars);
  builder.set_location(op.location);
  if (combined.size() != tiles.size()) {
    fail_type("The function must return {} values, one for each tile, but returned {}",
              tiles.size(), combined.size());
  }
  std::vector<std::optional<Operand>> yielded;
  Operands results;
  for (std::size_t i = 0; i < tiles.size(); ++i) {
    const Operand value = cast_implicitly(builder, combined[i], tiles[i].dtype(), "a result");
    if (value.type.size() != 1) {
      fail_type("The function must return scalars, but returned {}", describe(value));
    }
    yielded.emplace_back(with_shape(builder, value, {}));
    results.push_back(builder.operand_for(op.result(i)));
  }
  builder.terminate(region, OpCode::yield, yielded);
  builder.move_to(*op.parent);
  return results;
}

/// Checks the operand of a built-in reduction or scan, which counts booleans as int32.
Operand as_numbers(Builder& builder, const Operand& x) {
  const Operand number = positive(builder, x);
  return convert(builder, number, number.dtype());
}

Combiner one_operation(Builder& builder, OpCode code, DType dtype, const FloatOptions& options) {
  return [&builder, code, attrs = float_attributes(code, dtype, options)](const Operands& pair) {
    return Operands{builder.emit(code, pair, pair[0].type, attrs)};
  };
}

Operands broadcast_together(Builder& builder, Operands tiles, const Operands& identities) {
  if (tiles.empty()) fail_type("Expected at least one tile");
  if (identities.size() != tiles.size()) {
    fail_type("Expected {} identities, one for each tile, but got {}", tiles.size(),
              identities.size());
  }
  Shape shape;
  for (std::size_t i = 0; i < tiles.size(); ++i) {
    require_tile(tiles[i], "the value to combine");
    if (!identities[i].constant) fail_type("An identity must be a compile-time constant");
    shape = broadcast_shapes(shape, tiles[i].shape());
  }
  for (Operand& tile : tiles) tile = stretch(builder, tile, shape, "a tile");
  return tiles;
}

}  // namespace

Operand reduce(Builder& builder, OpCode code, const Operand& x, const std::optional<Axes>& axes,
               bool keep_dims, const FloatOptions& options) {
  Operand result = as_numbers(builder, x);
  const Combiner combine = one_operation(builder, code, result.dtype(), options);
  std::vector<bool> reduced(x.rank(), !axes);
  for (const std::int64_t axis : axes.value_or(Axes{})) {
    const int normal = normalise_axis(axis, x.rank());
    if (reduced[normal]) fail_type("The axes {} name axis {} twice", describe(*axes), normal);
    reduced[normal] = true;
  }

  // Neighbouring axes become one, so that they cost one reduction.
  Shape merged;
  Shape final_shape;
  std::vector<int> merged_axes;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const std::int64_t extent = x.shape()[axis];
    if (!reduced[axis] || keep_dims) final_shape.push_back(reduced[axis] ? 1 : extent);
    if (reduced[axis] && axis > 0 && reduced[axis - 1]) {
      merged.back() *= extent;
      continue;
    }
    if (reduced[axis]) merged_axes.push_back(static_cast<int>(merged.size()));
    merged.push_back(extent);
  }
  result = with_shape(builder, result, merged);
  for (auto axis = merged_axes.rbegin(); axis != merged_axes.rend(); ++axis) {
    result = combine_along(builder, OpCode::reduce, {result}, *axis, false, combine)[0];
  }
  return with_shape(builder, result, final_shape);
}

Operand scan(Builder& builder, OpCode code, const Operand& x, std::int64_t axis, bool reverse,
             const FloatOptions& options) {
  const Operand numbers = as_numbers(builder, x);
  return combine_along(builder, OpCode::scan, {numbers}, normalise_axis(axis, x.rank()), reverse,
                       one_operation(builder, code, numbers.dtype(), options))[0];
}

Operand arg_reduce(Builder& builder, OpCode code, const Operand& x,
                   std::optional<std::int64_t> axis, bool keep_dims, bool propagate_nan) {
  Operand values = as_numbers(builder, x);
  if (!axis) values = with_shape(builder, values, {x.type.size()});
  const int along = normalise_axis(axis.value_or(0), values.rank());
  Shape line(values.rank(), 1);
  line[along] = values.shape()[along];
  const Operand positions = stretch(
      builder, builder.emit(OpCode::iota, {}, Type::tile(DType::int32, line)), values.shape(), "");

  const auto both = [&](const Operand& p, const Operand& q) {
    return binary(builder, OpCode::bit_and, p, q);
  };
  const auto either = [&](const Operand& p, const Operand& q) {
    return binary(builder, OpCode::bit_or, p, q);
  };
  const Combiner pick = [&](const Operands& pairs) {
    const Operand& left = pairs[0];
    const Operand& right = pairs[2];
    const Operand earlier = compare(builder, Compare::lt, pairs[1], pairs[3]);
    const Operand better =
        compare(builder, code == OpCode::max ? Compare::gt : Compare::lt, left, right);
    Operand left_wins = either(better, both(compare(builder, Compare::eq, left, right), earlier));
    if (is_float(left.dtype())) {
      // The left wins through a NaN on one side, unless both are NaN and the right is earlier.
      const Operand& deciding = propagate_nan ? left : right;
      const Operand& other = propagate_nan ? right : left;
      const Operand is_nan = unary(builder, OpCode::isnan, deciding);
      const Operand other_is_number = compare(builder, Compare::eq, other, other);
      left_wins = either(left_wins, both(is_nan, either(other_is_number, earlier)));
    }
    return Operands{where(builder, left_wins, left, right),
                    where(builder, left_wins, pairs[1], pairs[3])};
  };
  Operand index =
      combine_along(builder, OpCode::reduce, {values, positions}, along, false, pick)[1];
  if (!keep_dims) return index;
  return axis ? expand_dims(builder, index, along) : with_shape(builder, index, Shape(x.rank(), 1));
}

Operands reduce_with(Builder& builder, const Operands& tiles, std::int64_t axis,
                     const Combiner& combine, const Operands& identities, bool keep_dims) {
  const Operands inputs = broadcast_together(builder, tiles, identities);
  const int along = normalise_axis(axis, inputs[0].rank());
  Operands results = combine_along(builder, OpCode::reduce, inputs, along, false, combine);
  if (keep_dims) {
    for (Operand& result : results) result = expand_dims(builder, result, along);
  }
  return results;
}

Operands scan_with(Builder& builder, const Operands& tiles, std::int64_t axis,
                   const Combiner& combine, const Operands& identities, bool reverse) {
  const Operands inputs = broadcast_together(builder, tiles, identities);
  return combine_along(builder, OpCode::scan, inputs, normalise_axis(axis, inputs[0].rank()),
                       reverse, combine);
}

}  // namespace tilewire::ir::build
