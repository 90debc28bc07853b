#pragma once

#include <functional>

#include "cuda/lower/lower.h"

namespace tilewire::cuda {

/// Prints a lowered kernel, and gives it to the same member of an `Assembler`.
struct Build {
  std::function<Program(const Lowered& lowered, const Plan& plan)> run;
  std::function<HeadStart(const Lowered& lowered, const Plan& plan)> start;
};

/// Bytes a thread, which cost less than a software pipeline gains.
inline constexpr int kHarmlessSpill = 32;

/// Takes the first plan whose shared memory fits, and then leaner ones while ptxas runs short of
/// registers. Each step down leaves a remark.
Program search_plans(const ir::Kernel& kernel, const Target& target, const PassObserver& observe,
                     const Build& build);

}  // namespace tilewire::cuda
