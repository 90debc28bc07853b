#include "cpu/compile/tile_emitter.h"

// A region that combines two scalars is lowered as an element-wise program, and run on whole
// tiles: first on all pairs of neighbours, then on pairs of those. So any user function gets the
// vector loops, at the price of one copy of the region for each halving.
namespace tilewire::cpu {
namespace {

AxisSplit with_extent(AxisSplit split, std::int64_t extent) {
  return {split.outer, extent, split.inner};
}

ir::Shape flat_shape(AxisSplit split) { return {split.outer * split.extent * split.inner}; }

}  // namespace

Tile TileEmitter::fold(ir::OpCode code, bool propagate_nan, const Tile& tile, AxisSplit split) {
  if (split.extent == 1 || split.extent * split.inner < kShortestUsefulRun) {
    const auto combine = [&](const Tiles& left, const Tiles& right) {
      return Tiles{
          elementwise(code, {{ir::Attr::propagate_nan, propagate_nan}}, {left[0], right[0]})};
    };
    return reduce({tile}, split, combine)[0];
  }
  const Operation operation{.code = code, .dtype = tile.dtype, .propagate_nan = propagate_nan};
  const bool by_rows = split.inner == 1;
  Tile result = allocate(tile.dtype, {split.outer * split.inner});
  const Tile scratch = allocate(tile.dtype, {split.extent / 2 * split.inner});
  assembler_.add(
      fold_step(elementwise_loop(vectors_, operation), by_rows ? vectors_.fold(operation) : nullptr,
                byte_width(tile.dtype), split),
      {result.slot, tile.slot, scratch.slot}, tile.size());
  return result;
}

void TileEmitter::copy_positions(const Tile& to, Positions to_positions, const Tile& from,
                                 Positions from_positions, AxisSplit copied) {
  const int width = byte_width(to.dtype);
  const std::int64_t inner = copied.inner;
  StridedCopy copy(width);
  copy.add_axis(copied.outer, to_positions.extent * inner, from_positions.extent * inner);
  copy.add_axis(copied.extent, to_positions.step * inner, from_positions.step * inner);
  copy.add_axis(inner, 1, 1);
  assembler_.add(
      copy_step(copy, {to_positions.first * inner * width}, {from_positions.first * inner * width}),
      {to.slot, from.slot}, 4 * flat_shape(copied)[0]);
}

Tiles TileEmitter::take_positions(const Tiles& tiles, Positions positions, AxisSplit taken) {
  Tiles parts;
  for (const Tile& tile : tiles) {
    parts.push_back(allocate(tile.dtype, flat_shape(taken)));
    copy_positions(parts.back(), {taken.extent, 0, 1}, tile, positions, taken);
  }
  return parts;
}

Tiles TileEmitter::combine_dense(const Tiles& left, const Tiles& right, const Combiner& combine) {
  Tiles results = combine(left, right);
  for (Tile& result : results) result = dense(result, left[0].stored);
  return results;
}

Tiles TileEmitter::reduce(Tiles tiles, AxisSplit split, const Combiner& combine) {
  for (std::int64_t extent = split.extent; extent > 1; extent /= 2) {
    const AxisSplit half = with_extent(split, extent / 2);
    const Tiles evens = take_positions(tiles, {extent, 0, 2}, half);
    tiles = combine_dense(evens, take_positions(tiles, {extent, 1, 2}, half), combine);
  }
  return tiles;
}

/// The prefixes at odd positions are the scan of the pairs. Each later even one is the prefix
/// before it, combined with its own element.
Tiles TileEmitter::scan(Tiles tiles, AxisSplit split, bool reverse, const Combiner& combine) {
  const std::int64_t extent = split.extent;
  if (extent == 1) return tiles;
  const auto every_other = [&](std::int64_t first) {
    return reverse ? Positions{extent, extent - 1 - first, -2} : Positions{extent, first, 2};
  };
  const AxisSplit half = with_extent(split, extent / 2);
  const Tiles evens = take_positions(tiles, every_other(0), half);
  const Tiles pairs = combine_dense(evens, take_positions(tiles, every_other(1), half), combine);
  const Tiles odd_prefixes = scan(pairs, half, false, combine);

  // Counts stay powers of two: the last position has no next element, and combines with a stale
  // one.
  const Positions in_order{half.extent, 0, 1};
  const AxisSplit all_but_one = with_extent(split, half.extent - 1);
  Tiles even_prefixes;
  if (half.extent > 1) {
    const Tiles next = take_positions(evens, in_order, half);
    for (std::size_t i = 0; i < tiles.size(); ++i) {
      copy_positions(next[i], in_order, evens[i], {half.extent, 1, 1}, all_but_one);
    }
    even_prefixes = combine_dense(odd_prefixes, next, combine);
  }
  for (std::size_t i = 0; i < tiles.size(); ++i) {
    tiles[i] = allocate(tiles[i].dtype, flat_shape(split));
    copy_positions(tiles[i], every_other(0), evens[i], in_order, with_extent(split, 1));
    copy_positions(tiles[i], every_other(1), odd_prefixes[i], in_order, half);
    if (half.extent > 1)
      copy_positions(tiles[i], every_other(2), even_prefixes[i], in_order, all_but_one);
  }
  return tiles;
}

}  // namespace tilewire::cpu
