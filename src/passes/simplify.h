#pragma once

#include "ir/ir.h"
#include "passes/multicast.h"

namespace tilewire::passes {

/// Readies a front end's kernel for either back end: merges repeated pure operations, fuses a
/// product into the sum that is its only use, and drops what nothing needs. The fusion changes
/// rounding, so it happens here, once, and both back ends give the same bits.
void simplify(ir::Kernel& kernel, NativeMulticasts native = NativeMulticasts::none);

}  // namespace tilewire::passes
