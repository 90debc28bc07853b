#pragma once

#include <functional>
#include <vector>

#include "cpu/compile/assembler.h"
#include "cpu/steps/steps.h"

namespace tilewire::cpu {

/// A tile while its kernel is lowered. Broadcasts are put off: what the slot holds may have an
/// extent of 1 where the tile has more, and a single element, with no extents, may stand for all.
struct Tile {
  Slot slot;
  DType dtype;
  ir::Shape stored;

  [[nodiscard]] std::int64_t size() const { return ir::element_count(stored); }
  [[nodiscard]] std::size_t bytes() const { return size() * byte_width(dtype); }
  [[nodiscard]] bool is_uniform() const { return size() == 1; }
};

using Tiles = std::vector<Tile>;

/// Adds the instructions of the pure operations on tiles. A `shape` is the tile's true one.
class TileEmitter {
 public:
  explicit TileEmitter(Assembler& assembler) : assembler_(assembler), vectors_(vector_loops()) {}

  Tile allocate(DType dtype, ir::Shape shape);
  Tile constant(DType dtype, std::uint64_t bits);
  /// With every element in its slot.
  Tile dense(const Tile& tile, const ir::Shape& shape);
  /// Writes every element to the slot of `to`.
  void copy_into(const Tile& to, const Tile& from);

  /// Any arithmetic, comparison or selection.
  Tile elementwise(ir::OpCode code, const ir::Attributes& attrs, Tiles operands);
  Tile convert(const Tile& tile, DType dtype, ir::Rounding rounding = ir::Rounding::standard);
  /// In the native dtype that its arithmetic is done in.
  Tile widen(const Tile& tile);

  Tile reshape(const Tile& tile, const ir::Shape& from, const ir::Shape& to);
  Tile permute(const Tile& tile, const std::vector<std::int64_t>& axes);
  Tile cat(const Tiles& halves, const ir::Shape& half_shape, std::int64_t axis);
  Tile extract(const Tile& tile, const ir::Shape& shape, const Tiles& indices,
               const ir::Shape& part_shape);
  Tile insert(const Tile& tile, const ir::Shape& shape, const Tiles& indices, const Tile& part,
              const ir::Shape& part_shape);
  Tile repack(const Tile& tile, const ir::Type& from, const ir::Type& to);
  Tile mma(const Tiles& operands, const ir::Shape& a_shape, const ir::Shape& b_shape,
           const ir::Shape& shape);

  // The rest are in reductions.cpp. Their tiles are dense.

  /// Folds an axis with one commutative operation.
  Tile fold(ir::OpCode code, bool propagate_nan, const Tile& tile, AxisSplit split);

  /// Combines the left tiles with the right, element by element.
  using Combiner = std::function<Tiles(const Tiles& left, const Tiles& right)>;
  /// These keep the elements in order, so `combine` need only be associative.
  Tiles reduce(Tiles tiles, AxisSplit split, const Combiner& combine);
  Tiles scan(Tiles tiles, AxisSplit split, bool reverse, const Combiner& combine);

  [[nodiscard]] const VectorLoops& vectors() const { return vectors_; }

 private:
  /// Evenly spaced positions along an axis of `extent`.
  struct Positions {
    std::int64_t extent;
    std::int64_t first;
    std::int64_t step;
  };

  Tile map(Loop loop, DType dtype, Tiles operands,
           RoundingDirection direction = RoundingDirection::nearest_even);
  Tile convert_exactly(const Tile& tile, DType dtype, RoundingDirection direction);

  void copy_positions(const Tile& to, Positions to_positions, const Tile& from,
                      Positions from_positions, AxisSplit copied);
  Tiles take_positions(const Tiles& tiles, Positions positions, AxisSplit taken);
  Tiles combine_dense(const Tiles& left, const Tiles& right, const Combiner& combine);

  Assembler& assembler_;
  const VectorLoops& vectors_;
};

}  // namespace tilewire::cpu
