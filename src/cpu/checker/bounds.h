#pragma once

#include "cpu/checker/access.h"
#include "cpu/monitors/footprint.h"

/// Each throws if the step is about to leave its array in a way that the language leaves undefined.
/// The CPU would forgive most of these, and a GPU would not.
namespace tilewire::cpu::check {

void check_bounds(const Probe& access, const Footprint& footprint, const Launch& launch);
void check_slice(const Probe& slice);

}  // namespace tilewire::cpu::check
