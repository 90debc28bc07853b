#pragma once

#include <vector>

#include "cpu/code.h"
#include "cpu/steps/strided_copy.h"
#include "ir/ir.h"
#include "support/float_formats.h"

/// The makers of every `Step`. Each comment lists the slots that the step takes. Tiles are dense
/// and row-major unless the comment says otherwise.
namespace tilewire::cpu {

// ---- tile_steps.cpp

/// An operand of `broadcasting_step`.
struct Stretched {
  int width;        // of an element, in bytes
  ir::Shape shape;  // may have 1 where the result's has more; a single element needs none
  Loop repetition;
};

/// (result, operands...): `loop` over operands that it stretches as it goes.
Step broadcasting_step(Loop loop, int width, const ir::Shape& shape,
                       const std::vector<Stretched>& operands);
/// Makes the arithmetic of `step` round in `direction`.
Step with_rounding(Step step, RoundingDirection direction);
/// (result, tile): any conversion to a float, or from one to `float32`, an element at a time.
Step exact_conversion_step(DType from, DType to, RoundingDirection direction, std::int64_t count);
/// (result, source); the two may be the same.
Step move_step(std::size_t bytes);
/// (result)
Step iota_step(std::int64_t count);
/// (result, tile): splits bytes into 4-bit elements, or joins them.
Step nibble_step(bool split, std::int64_t bytes);

/// An int32 index that moves one end of a copy by `bytes` for each unit, modulo `count`.
struct SubTileIndex {
  std::int64_t count;
  std::int64_t bytes;
};
struct CopyEnd {
  std::int64_t offset_bytes = 0;
  std::vector<SubTileIndex> indices;
};
/// (to, from, the indices of `to`..., those of `from`...)
Step copy_step(const StridedCopy& copy, CopyEnd to = {}, CopyEnd from = {});

/// A tile seen as three axes: the one in question, those before it, and those after.
struct AxisSplit {
  std::int64_t outer;
  std::int64_t extent;
  std::int64_t inner;
};
/// (result, tile, scratch for half of `extent * inner`): folds the axis with `loop`, or with
/// `rows` if that is not null.
Step fold_step(Loop loop, FoldLoop rows, int width, AxisSplit split);
/// (result, a, b, acc)
Step matrix_step(MatrixLoop loop, int width, std::int64_t batch, std::int64_t m, std::int64_t n,
                 std::int64_t k);

// ---- Each of these takes (the result if there is one, the operands...) of its operation.

/// For a query of the grid, an array or a list, or a view. In array_steps.cpp.
Step array_step(const ir::Op& op);
/// In memory_steps.cpp. `polls`: the block should `observe` what it reads.
Step load_step(const ir::Op& op, bool polls);
Step store_step(const ir::Op& op);
/// For gather, scatter and the atomics, whose coordinates must have been made int64.
Step indexed_step(const ir::Op& op, bool polls);
/// For print and assert. In output_steps.cpp.
Step output_step(const ir::Op& op);
/// For every operation that needs a world but the collectives. In comm_steps.cpp.
Step comm_step(const ir::Op& op);
/// For a `test` in an endless loop, with that loop's watch as one more slot.
Step watched_test_step(const ir::Op& op);
/// For `arrive` and `await_arrivals`. This and the next two are in collective_steps.cpp.
Step barrier_step(const ir::Op& op);
/// (): awaits every `arrive` that the block has left open.
Step close_barriers_step();
/// For the others. The tiles' elements are `width` bytes wide, which `combine` must match. It is
/// null unless the collective reduces.
Step collective_step(const ir::Op& op, Loop combine, int width);

// ---- control_steps.cpp

Step constant_step(Outcome outcome);
/// (bool_ scalar)
Step jump_unless_step();
/// (counter, start, stop, step): sets the counter, and jumps if the loop has no iteration.
Step enter_count_step(int width);
/// (counter, stop, step): advances the counter, and jumps if there is another iteration.
Step advance_count_step(int width);

/// The bytes of a loop's record of what its polls have seen.
extern const std::size_t kWatchBytes;
/// (watch): comes before a loop that polls memory.
Step start_watch_step();
/// Whether the loop has polled in vain for the timeout, and is in its last iteration.
bool is_overdue(const Block& block, Slot watch);
/// (the slots of `repeat`..., watch): makes the jump of `repeat` a spin now and then. If the loop
/// is `endless`, it fails once its polls have seen no change for the timeout.
Step watched_step(Step repeat, int repeat_slots, bool endless);

}  // namespace tilewire::cpu
