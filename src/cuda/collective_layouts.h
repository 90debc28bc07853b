#pragma once

#include "ir/ir.h"

namespace tilewire::cuda {

/// The layout in which a tile enters or leaves a collective. What one PE sends another is a *row*:
/// the tile, or with `has_pe_axis` one index of its first axis. The threads take the row's 16-byte
/// vectors in turn, so that their accesses coalesce, and hold the same part of every row.
///
/// Where there are more threads than vectors the rest hold copies, which a collective neither reads
/// nor fills in.
ir::Layout wire_layout(const ir::Type& tile, bool has_pe_axis, int thread_bits);

}  // namespace tilewire::cuda
