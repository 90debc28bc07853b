#include "cpu/compile/tile_emitter.h"

#include <algorithm>

namespace tilewire::cpu {
namespace {

using ir::Attr;
using ir::OpCode;
using ir::Shape;

RoundingDirection direction_of(ir::Rounding rounding) {
  switch (rounding) {
    case ir::Rounding::zero: return RoundingDirection::zero;
    case ir::Rounding::down: return RoundingDirection::down;
    case ir::Rounding::up: return RoundingDirection::up;
    case ir::Rounding::away: return RoundingDirection::nearest_away;
    default: return RoundingDirection::nearest_even;
  }
}

bool is_native(DType dtype) {
  return !is_float(dtype) || dtype == DType::float32 || dtype == DType::float64;
}

DType unsigned_of_width(int width) {
  if (width == 1) return DType::uint8;
  if (width == 2) return DType::uint16;
  return width == 4 ? DType::uint32 : DType::uint64;
}

/// Whether going through float32 gives the same as rounding once.
bool passes_through_float32(DType from, DType to) {
  if (is_float(from)) return from != DType::float64;
  // An integer that float32 must round is far beyond these dtypes' range.
  const bool overflows =
      to == DType::float16 || to == DType::float8_e4m3fn || to == DType::float8_e5m2;
  return byte_width(from) <= 2 || overflows;
}

/// For `rank` axes, with zero where the tile repeats itself.
Shape strides_of(const Tile& tile, std::size_t rank) {
  Shape strides(rank);
  if (tile.is_uniform()) return strides;
  std::int64_t stride = 1;
  for (std::size_t k = rank; k-- > 0; stride *= tile.stored[k]) {
    strides[k] = tile.stored[k] == 1 ? 0 : stride;
  }
  return strides;
}

/// Whether `tile` changes between being dense and repeating itself so often that a call for each
/// run would cost more than writing it out.
bool stretches_in_short_runs(const Tile& tile, const Shape& shape) {
  if (tile.is_uniform()) return false;
  std::int64_t stored = 1;
  std::int64_t run = 1;
  for (std::size_t k = shape.size(); k-- > 0 && run < kShortestUsefulRun;) {
    stored *= tile.stored[k];
    if (stored != 1 && stored != run * shape[k]) return true;
    run *= shape[k];
  }
  return false;
}

StridedCopy box_copy(const Shape& box, const Tile& to, const Tile& from) {
  const Shape to_strides = strides_of(to, box.size());
  const Shape from_strides = strides_of(from, box.size());
  StridedCopy copy(byte_width(to.dtype));
  for (std::size_t k = 0; k < box.size(); ++k)
    copy.add_axis(box[k], to_strides[k], from_strides[k]);
  return copy;
}

/// Where in `tile` the sub-tile lies that `indices` name. Their slots are added to `slots`.
CopyEnd sub_tile(const Tile& tile, const Shape& shape, const Tiles& indices,
                 const Shape& part_shape, std::vector<Slot>& slots) {
  const Shape strides = strides_of(tile, shape.size());
  CopyEnd end;
  for (std::size_t k = 0; k < shape.size(); ++k) {
    end.indices.push_back(
        {shape[k] / part_shape[k], part_shape[k] * strides[k] * byte_width(tile.dtype)});
    slots.push_back(indices[k].slot);
  }
  return end;
}

}  // namespace

Tile TileEmitter::allocate(DType dtype, Shape shape) {
  const Slot slot = assembler_.add_slot(ir::element_count(shape) * byte_width(dtype));
  return {slot, dtype, std::move(shape)};
}

Tile TileEmitter::constant(DType dtype, std::uint64_t bits) {
  return {assembler_.constant(bits, byte_width(dtype)), dtype, {}};
}

Tile TileEmitter::dense(const Tile& tile, const Shape& shape) {
  if (tile.size() == ir::element_count(shape)) return {tile.slot, tile.dtype, shape};
  Tile result = allocate(tile.dtype, shape);
  copy_into(result, tile);
  return result;
}

void TileEmitter::copy_into(const Tile& to, const Tile& from) {
  if (from.size() == to.size()) {
    assembler_.add(move_step(to.bytes()), {to.slot, from.slot}, to.size(), 1 << 1);
  } else {
    assembler_.add(copy_step(box_copy(to.stored, to, from)), {to.slot, from.slot}, to.size());
  }
}

/// The result repeats itself wherever all the operands do, and is computed just once there.
Tile TileEmitter::map(Loop loop, DType dtype, Tiles operands, RoundingDirection direction) {
  Shape shape;
  for (const Tile& operand : operands) {
    if (operand.is_uniform()) continue;
    shape.resize(operand.stored.size(), 1);
    for (std::size_t k = 0; k < shape.size(); ++k) shape[k] = std::max(shape[k], operand.stored[k]);
  }
  for (Tile& operand : operands) {
    if (stretches_in_short_runs(operand, shape)) operand = dense(operand, shape);
  }
  Tile result = allocate(dtype, shape);
  std::vector<Slot> slots{result.slot};
  std::vector<Stretched> stretched;
  Assembler::InPlace in_place = 0;
  bool is_plain = direction == RoundingDirection::nearest_even;
  for (const Tile& operand : operands) {
    const int width = byte_width(operand.dtype);
    const bool is_dense = operand.size() == result.size();
    is_plain = is_plain && is_dense;
    if (is_dense && width == byte_width(dtype)) in_place |= 1 << slots.size();
    slots.push_back(operand.slot);
    stretched.push_back(
        {width, operand.is_uniform() ? Shape{} : operand.stored, vectors_.repetition(width)});
  }
  if (is_plain) {
    assembler_.add(loop, result.size(), slots, in_place);
    return result;
  }
  Step step = broadcasting_step(loop, byte_width(dtype), shape, stretched);
  if (direction != RoundingDirection::nearest_even) step = with_rounding(step, direction);
  assembler_.add(step, slots, result.size(), in_place);
  return result;
}

Tile TileEmitter::elementwise(OpCode code, const ir::Attributes& attrs, Tiles operands) {
  if (code == OpCode::select) {
    const DType dtype = operands[1].dtype;
    return map(elementwise_loop(vectors_, {code, unsigned_of_width(byte_width(dtype))}), dtype,
               operands);
  }
  const DType dtype = operands[0].dtype;
  const bool flushes = dtype == DType::float32 && attrs.flag(Attr::flush_to_zero);
  for (Tile& operand : operands) {
    operand = flushes ? map(vectors_.flush_subnormals, dtype, {operand}) : widen(operand);
  }
  Operation operation{code, operands[0].dtype, attrs.get<ir::Compare>(Attr::compare),
                      attrs.flag(Attr::propagate_nan)};
  if (code == OpCode::compare &&
      (operation.compare == ir::Compare::ge || operation.compare == ir::Compare::gt)) {
    operation.compare = operation.compare == ir::Compare::ge ? ir::Compare::le : ir::Compare::lt;
    std::swap(operands[0], operands[1]);
  }
  const Loop loop = elementwise_loop(vectors_, operation);
  if (code == OpCode::compare || code == OpCode::isnan) return map(loop, DType::bool_, operands);

  // Rounding twice in one direction is the same as rounding once.
  const auto rounding = attrs.get<ir::Rounding>(Attr::rounding);
  const Tile result = map(loop, operation.dtype, operands, direction_of(rounding));
  return flushes ? map(vectors_.flush_subnormals, dtype, {result})
                 : convert(result, dtype, rounding);
}

Tile TileEmitter::widen(const Tile& tile) {
  if (is_native(tile.dtype)) return tile;
  const Loop loop = vectors_.conversion(tile.dtype, DType::float32);
  return loop != nullptr ? map(loop, DType::float32, {tile})
                         : convert_exactly(tile, DType::float32, RoundingDirection::nearest_even);
}

Tile TileEmitter::convert(const Tile& tile, DType dtype, ir::Rounding rounding) {
  if (tile.dtype == dtype) return tile;
  Tile source = widen(tile);
  if (source.dtype == dtype) return source;
  const RoundingDirection direction = direction_of(rounding);
  const bool may_round = is_float(dtype) && dtype != DType::float64;
  if (may_round && direction != RoundingDirection::nearest_even) {
    return convert_exactly(source, dtype, direction);
  }
  if (!is_native(dtype) && passes_through_float32(source.dtype, dtype)) {
    source = convert(source, DType::float32);
  }
  const Loop loop = vectors_.conversion(source.dtype, dtype);
  return loop != nullptr ? map(loop, dtype, {source}) : convert_exactly(source, dtype, direction);
}

Tile TileEmitter::convert_exactly(const Tile& tile, DType dtype, RoundingDirection direction) {
  constexpr std::int64_t kElementCost = 128;
  Tile result = allocate(dtype, tile.stored);
  assembler_.add(exact_conversion_step(tile.dtype, dtype, direction, tile.size()),
                 {result.slot, tile.slot}, kElementCost * tile.size());
  return result;
}

Tile TileEmitter::reshape(const Tile& tile, const Shape& from, const Shape& to) {
  if (tile.is_uniform()) return tile;
  // If axes of extent 1 only come and go, what is broadcast can stay so.
  Shape stored(to.size(), 1);
  std::size_t source = 0;
  for (std::size_t k = 0; k < to.size(); ++k) {
    if (to[k] == 1) continue;
    while (from[source] == 1) ++source;
    if (from[source] != to[k]) return {dense(tile, from).slot, tile.dtype, to};
    stored[k] = tile.stored[source++];
  }
  return {tile.slot, tile.dtype, stored};
}

Tile TileEmitter::permute(const Tile& tile, const std::vector<std::int64_t>& axes) {
  if (tile.is_uniform()) return tile;
  Shape shape;
  std::vector<std::int64_t> long_axes;
  for (const std::int64_t axis : axes) {
    shape.push_back(tile.stored[axis]);
    if (tile.stored[axis] > 1) long_axes.push_back(axis);
  }
  if (std::ranges::is_sorted(long_axes)) return {tile.slot, tile.dtype, shape};

  Tile result = allocate(tile.dtype, shape);
  const Shape to_strides = strides_of(result, axes.size());
  const Shape from_strides = strides_of(tile, axes.size());
  StridedCopy copy(byte_width(tile.dtype));
  for (std::size_t k = 0; k < axes.size(); ++k)
    copy.add_axis(shape[k], to_strides[k], from_strides[axes[k]]);
  assembler_.add(copy_step(copy), {result.slot, tile.slot}, 4 * tile.size());
  return result;
}

Tile TileEmitter::cat(const Tiles& halves, const Shape& half_shape, std::int64_t axis) {
  Shape shape = half_shape;
  shape[axis] *= 2;
  Tile result = allocate(halves[0].dtype, shape);
  const std::int64_t half_bytes =
      half_shape[axis] * strides_of(result, shape.size())[axis] * byte_width(result.dtype);
  for (const int i : {0, 1}) {
    assembler_.add(copy_step(box_copy(half_shape, result, halves[i]), {i * half_bytes}),
                   {result.slot, halves[i].slot}, result.size() / 2);
  }
  return result;
}

Tile TileEmitter::extract(const Tile& tile, const Shape& shape, const Tiles& indices,
                          const Shape& part_shape) {
  if (tile.is_uniform() || part_shape == shape) return tile;
  Tile part = allocate(tile.dtype, part_shape);
  std::vector<Slot> slots{part.slot, tile.slot};
  const CopyEnd from = sub_tile(tile, shape, indices, part_shape, slots);
  assembler_.add(copy_step(box_copy(part_shape, part, tile), {}, from), slots, part.size());
  return part;
}

Tile TileEmitter::insert(const Tile& tile, const Shape& shape, const Tiles& indices,
                         const Tile& part, const Shape& part_shape) {
  if (part_shape == shape) return part;
  // The move costs nothing if this is the tile's last use, since the result then takes its place.
  Tile result = allocate(tile.dtype, shape);
  copy_into(result, tile);
  std::vector<Slot> slots{result.slot, part.slot};
  const CopyEnd to = sub_tile(result, shape, indices, part_shape, slots);
  assembler_.add(copy_step(box_copy(part_shape, result, part), to), slots,
                 ir::element_count(part_shape));
  return result;
}

Tile TileEmitter::repack(const Tile& tile, const ir::Type& from, const ir::Type& to) {
  if (bit_width(from.dtype) == bit_width(to.dtype)) return {tile.slot, to.dtype, tile.stored};
  const Tile source = dense(tile, from.shape);
  const bool splits = bit_width(to.dtype) < 8;
  if (!splits && bit_width(from.dtype) >= 8) return {source.slot, to.dtype, to.shape};
  Tile result = allocate(to.dtype, to.shape);
  const std::int64_t bytes = to.size() * bit_width(to.dtype) / 8;
  assembler_.add(nibble_step(splits, bytes), {result.slot, source.slot}, 4 * bytes);
  return result;
}

Tile TileEmitter::mma(const Tiles& operands, const Shape& a_shape, const Shape& b_shape,
                      const Shape& shape) {
  const DType dtype = operands[2].dtype;
  const DType sum_dtype = is_native(dtype) ? dtype : DType::float32;
  const Tiles wide{convert(operands[0], sum_dtype), convert(operands[1], sum_dtype),
                   widen(operands[2])};
  if (ir::element_count(a_shape) == 1 && ir::element_count(b_shape) == 1) {
    // This is the one product that the region of a reduction can hold, where it runs on lanes.
    if (is_float(dtype)) return convert(elementwise(OpCode::fma, {}, wide), dtype);
    const Tile product = convert(elementwise(OpCode::mul, {}, {wide[0], wide[1]}), DType::int64);
    const Tile exact = elementwise(OpCode::add, {}, {product, convert(wide[2], DType::int64)});
    constexpr std::uint64_t kMost = 0x7fff'ffff;
    const Tile capped = elementwise(OpCode::min, {}, {exact, constant(DType::int64, kMost)});
    return convert(elementwise(OpCode::max, {}, {capped, constant(DType::int64, ~kMost)}), dtype);
  }
  const Tile a = dense(wide[0], a_shape);
  const Tile b = dense(wide[1], b_shape);
  const Tile acc = dense(wide[2], shape);
  const Tile sum = allocate(sum_dtype, shape);
  const std::int64_t m = shape[shape.size() - 2];
  const std::int64_t n = shape.back();
  const std::int64_t k = a_shape.back();
  const bool acc_is_factor = acc.slot == a.slot || acc.slot == b.slot;
  assembler_.add(
      matrix_step(vectors_.matrix(sum_dtype), byte_width(sum_dtype), sum.size() / (m * n), m, n, k),
      {sum.slot, a.slot, b.slot, acc.slot}, sum.size() * k / 4, acc_is_factor ? 0 : 1 << 3);
  return convert(sum, dtype);
}

}  // namespace tilewire::cpu
