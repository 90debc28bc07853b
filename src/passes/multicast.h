#pragma once

#include "ir/ir.h"

namespace tilewire::passes {

/// Turns each access to a `multicast` view into a loop over the members' copies. A load adds them
/// in order, so every PE gets the same bits. An atomic gives the old values of this PE's copy.
/// A target that `has_switch` keeps its signals and plain loads and stores, for `multimem`.
void expand_multicasts(ir::Kernel& kernel, bool has_switch);

}  // namespace tilewire::passes
