#pragma once

#include "ir/ir.h"

namespace tilewire::cpu {

/// Turns each loop that does nothing but `test` a flag until it passes into a `wait`. The block
/// then parks, so that its thread rests and a deadlock is seen at once.
void turn_idle_loops_into_waits(ir::Kernel& kernel);

}  // namespace tilewire::cpu
