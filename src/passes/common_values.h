#pragma once

#include "ir/ir.h"

namespace tilewire::passes {

/// Replaces a pure operation by an equal one that has run before it, and drops operations that
/// give back their operand. Inlining and broadcasting repeat much, and two accesses are only known
/// to touch the same elements once their offsets are one value.
void merge_common_values(ir::Region& body);

}  // namespace tilewire::passes
