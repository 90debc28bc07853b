#pragma once

#include "ir/ir.h"

/// What the passes and the emitter must agree on with include/tilewire/device/collective.cuh.
namespace tilewire::cuda {

/// What one member sends another in a tile collective: its tile, or one of its rows.
ir::Shape row_shape(const ir::Op& collective);

/// Into how many groups the threads divide the members' rows. It is more than one where a thread
/// could not hold its part of every member's, and a row has work for only some of the threads.
int member_groups(const ir::Op& collective, int thread_bits);

struct WireLayouts {
  ir::Layout operand;
  ir::Layout result;
};

/// The threads take a row's 16-byte vectors in turn, so that their accesses coalesce, and hold the
/// same part of every row of their group's. Any further threads hold copies, which a collective
/// does not fill in.
WireLayouts wire_layouts(const ir::Op& collective, int thread_bits);

/// Whether some `arrive` or `await_arrivals` is not one of a pair that stands side by side.
bool splits_barriers(const ir::Region& region);

}  // namespace tilewire::cuda
