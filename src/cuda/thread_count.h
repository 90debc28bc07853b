#pragma once

#include "cuda/target/target.h"
#include "ir/ir.h"

namespace tilewire::cuda {

/// The most bytes that one loop's iteration loads for its products.
int largest_iteration_bytes(const ir::Kernel& kernel);

/// How many threads hold a block's tiles.
int choose_threads(const ir::Kernel& kernel, const Target& target);

}  // namespace tilewire::cuda
