#pragma once

#include "ir/ir.h"

namespace tilewire::passes {

/// Turns a long run of like operations, as `static_iter` leaves, back into a loop. The repetitions
/// may differ in integer constants that count evenly. A GPU's compiler takes seconds over each ten
/// thousand instructions, and unrolling so many gains nothing.
void reroll_loops(ir::Region& region);

}  // namespace tilewire::passes
