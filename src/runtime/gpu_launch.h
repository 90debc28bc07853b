#pragma once

#include "runtime/launch.h"

/// The GPU's halves of `launch` and `prepare`.
namespace tilewire::runtime {

void launch_on_gpu(const Variant& variant, const Place& place, Arguments& arguments,
                   const ir::Grid& grid, const LaunchOptions& options);

std::int64_t prepare_on_gpu(const Variant& variant, const Place& place);

}  // namespace tilewire::runtime
