#pragma once

#include "cuda/plan.h"
#include "ir/ir.h"

namespace tilewire::cuda {

struct Lowered {
  ir::Kernel kernel;
  ir::Schedule schedule = ir::Schedule::direct;
  int shared_bytes = 0;  // more than the target has if the plan does not fit
  Remarks remarks;
};

/// Runs the passes of passes.h on a copy of a simplified kernel.
Lowered lower(const ir::Kernel& source, const Plan& plan, const PassObserver& observe);

}  // namespace tilewire::cuda
