#pragma once

#include <cstdint>

#include "ir/ir.h"

namespace tilewire::passes {

/// The accesses to a `multicast` view that a target makes itself.
enum class NativeMulticasts : std::uint8_t {
  none,
  signals,  // which then share one fence
  tiles,    // plain loads and stores too, for `multimem`
};

/// Turns each other access to a `multicast` view into a loop over the members' copies. A load adds
/// them in order, so every PE gets the same bits. An atomic gives the old values of this PE's copy.
void expand_multicasts(ir::Kernel& kernel, NativeMulticasts native);

}  // namespace tilewire::passes
