#pragma once

#include "ir/ir.h"

/// What the passes and the emitter must agree on with include/tilewire/device/collective.cuh.
namespace tilewire::cuda {

/// What one member sends another in a tile collective: its tile, or one of its rows.
ir::Shape row_shape(const ir::Op& collective);

struct WireLayouts {
  ir::Layout operand;
  ir::Layout result;
};

/// The threads take a row's 16-byte vectors in turn, so that their accesses coalesce, and hold the
/// same part of every row. Where there are more threads than vectors the rest hold copies, which a
/// collective neither reads nor fills in.
WireLayouts wire_layouts(const ir::Op& collective, int thread_bits);

/// Whether some `arrive` or `await_arrivals` is not one of a pair that stands side by side.
bool splits_barriers(const ir::Region& region);

}  // namespace tilewire::cuda
