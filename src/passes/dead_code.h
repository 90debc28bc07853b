#pragma once

#include "ir/ir.h"

namespace tilewire::passes {

/// Whether `op` must run even if nothing reads its results. A weak load need not.
bool has_side_effect(const ir::Op& op);

/// Keeps only what a side effect depends on: operations, whole branches and loops, and the values
/// that those carry.
void remove_dead_code(ir::Region& body);

}  // namespace tilewire::passes
