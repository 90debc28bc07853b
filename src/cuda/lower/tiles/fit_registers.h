#pragma once

#include "cuda/remarks.h"
#include "ir/ir.h"

namespace tilewire::cuda {

/// Runs tiles that an SM's registers cannot hold in pieces, one after
/// another, wherever the pieces are independent. It comes before any plan, since plans follow from
/// the tiles' sizes.
void fit_registers(ir::Kernel& kernel, Remarks& remarks);

/// Halves once more, for a kernel with products whose tiles fit by their bytes, and yet spill.
/// Returns false if they are too small to be the cause, or cannot be halved.
bool halve_nearly_too_large(ir::Kernel& kernel, Remarks& remarks);

}  // namespace tilewire::cuda
