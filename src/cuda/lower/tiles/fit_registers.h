#pragma once

#include "cuda/remarks.h"
#include "ir/ir.h"

namespace tilewire::cuda {

/// A copy of the kernel in which tiles that an SM's registers cannot hold run in pieces, one after
/// another, wherever the pieces are independent. It comes before any plan, since plans follow from
/// the tiles' sizes.
ir::Kernel fit_registers(const ir::Kernel& kernel, Remarks& remarks);

}  // namespace tilewire::cuda
