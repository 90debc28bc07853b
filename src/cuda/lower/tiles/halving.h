#pragma once

#include "cuda/analysis/operand_axes.h"
#include "ir/ir.h"

namespace tilewire::cuda {

/// Cuts `tile` in two along `axis`, with everything that is computed from it or for it, and runs
/// that part of the kernel once for each half. Returns false, and changes nothing, if the halves
/// depend on each other: through a reduction along that axis, say, or through memory.
bool halve(ir::Kernel& kernel, ir::Value* tile, Axis axis);

}  // namespace tilewire::cuda
