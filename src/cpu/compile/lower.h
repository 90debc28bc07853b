#pragma once

#include "cpu/code.h"
#include "ir/ir.h"

namespace tilewire::cpu {

/// Flattens a kernel into instructions: control flow becomes jumps, and values become slots.
Code lower(const ir::Kernel& kernel);

}  // namespace tilewire::cpu
