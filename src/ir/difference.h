#pragma once

#include "ir/ir.h"

namespace tilewire::ir {

/// The first operation of `a` that is not the same in `b`, if the shapes of tiles and the
/// broadcasts and reshapes between them are ignored. Null if there is none.
const Op* first_difference_beyond_shapes(const Kernel& a, const Kernel& b);

}  // namespace tilewire::ir
