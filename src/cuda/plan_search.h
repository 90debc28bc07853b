#pragma once

#include <functional>

#include "cuda/lower/lower.h"

namespace tilewire::cuda {

/// Prints and assembles a lowered kernel.
using Build = std::function<Program(const Lowered& lowered, const Plan& plan)>;

/// Takes the first plan whose shared memory fits, and then leaner ones while ptxas runs short of
/// registers. Each step down leaves a remark.
Program search_plans(const ir::Kernel& kernel, const Target& target, const PassObserver& observe,
                     const Build& build);

}  // namespace tilewire::cuda
