#pragma once

#include <memory_resource>
#include <vector>

#include "comm/gpu/dependencies.h"
#include "comm/world.h"
#include "runtime/arguments.h"
#include "runtime/variant.h"

namespace tilewire::runtime {

/// Adds to `uses` whom a launch by `pe` may signal, and on what it may wait. A PE's number or a
/// branch that follows from the scalar arguments and `my_pe` is evaluated. Any other number stands
/// for the whole team, and any other branch is taken.
void find_channel_uses(const Variant& variant, const comm::Pe& pe, Arguments& arguments,
                       std::pmr::vector<comm::ChannelUse>& uses);

}  // namespace tilewire::runtime
