#pragma once

#include "ir/ir.h"

namespace tilewire::ir::build {

/// Replaces each loop that never repeats, such as a function with early returns, by nested
/// branches:
///
///     loop { if c { break x } else { yield }; rest; break y }
///
/// becomes `if c { yield x } else { rest; yield y }`. A loop stays where that would copy `rest`.
/// Regions whose end cannot be reached must still lack their terminators.
void turn_early_exits_into_branches(Region& body);

}  // namespace tilewire::ir::build
