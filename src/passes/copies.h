#pragma once

#include "ir/ir.h"

namespace tilewire::passes {

/// The array that a `copy` reads.
ir::Value* source_of(const ir::Op& copy);

/// Puts a `load` and its `store` in the place of a `copy`, and returns the store.
ir::Op& expand_copy(ir::Op& copy);

}  // namespace tilewire::passes
