#pragma once

#include "ir/ir.h"
#include "passes/multicast.h"

namespace tilewire::passes {

/// What a target has instructions for. The rest is expanded into loads and stores.
struct NativeOps {
  NativeMulticasts multicasts = NativeMulticasts::none;
  bool copies = false;  // and a launch's transfers, which otherwise its first block makes
};

/// Readies a front end's kernel for either back end: merges repeated pure operations, fuses a
/// product into the sum that is its only use, and drops what nothing needs. The fusion changes
/// rounding, so it happens here, once, and both back ends give the same bits.
void simplify(ir::Kernel& kernel, NativeOps native = {});

}  // namespace tilewire::passes
