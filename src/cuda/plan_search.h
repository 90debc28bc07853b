#pragma once

#include <functional>

#include "cuda/lower/lower.h"

namespace tilewire::cuda {

/// Prints a lowered kernel, and gives it to the same member of an `Assembler`.
struct Build {
  std::function<Program(const Lowered& lowered, const Plan& plan)> run;
  std::function<HeadStart(const Lowered& lowered, const Plan& plan)> start;
};

/// Whether ptxas has kept its products asynchronous, and spilled too little to matter.
bool fits_registers(const Program& program);

/// Takes the first plan whose shared memory fits, and then leaner ones while ptxas runs short of
/// registers. Each step down leaves a remark.
Program search_plans(const ir::Kernel& kernel, const Target& target, const PassObserver& observe,
                     const Build& build);

}  // namespace tilewire::cuda
