#pragma once

#include "cuda/analysis/index_patterns.h"
#include "ir/ir.h"
#include "passes/flow.h"

namespace tilewire::cuda {

/// Whether `op` is a relaxed atomic addition within the GPU, whose result nothing uses. Two of them
/// may land in either order.
bool only_adds(const ir::Op& op, const passes::Uses& uses);

/// If the elements of `atomic` fill a box of its array, puts before it a `store` of its operand to
/// that box, which tells TMA where to add. Else it gives null, and may leave dead code.
ir::Op* box_of(ir::Op& atomic, const IndexPatterns& patterns);

}  // namespace tilewire::cuda
