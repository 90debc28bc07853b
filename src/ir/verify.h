#pragma once

#include "ir/ir.h"

namespace tilewire::ir {

/// Checks what ops.def says of each operation, and that every value is defined before its uses.
/// Throws an internal error at the first operation that breaks a rule. Safe on any kernel that the
/// parser or a cursor can make, and the back ends may rely on all that it accepts.
void verify(const Kernel& kernel);

}  // namespace tilewire::ir
