#pragma once

#include "ir/ir.h"

namespace tilewire::passes {

/// The array that a `copy` or a `copy_array` reads.
ir::Value* source_of(const ir::Op& copy);

/// The array that names the rows of a `copy_array`; null if it copies all.
ir::Value* rows_of(const ir::Op& copy);

/// Puts a `load` and its `store` in the place of a `copy`, and returns the store.
ir::Op& expand_copy(ir::Op& copy);

/// Puts loops of `copy` in the place of a `copy_array`.
void expand_array_copy(ir::Op& copy);

}  // namespace tilewire::passes
