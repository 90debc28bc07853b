#pragma once

#include <functional>
#include <string>
#include <vector>

#include "cuda/compile.h"
#include "runtime/settings.h"

namespace tilewire::runtime {

/// Compiles CUDA C++ with NVRTC and links it if need be, or finds it in the disk cache. Threads and
/// processes that ask for the same thing at once compile it once. `poll` is called now and then,
/// and may end the wait by throwing.
cuda::Binary assemble(const std::string& source, const std::vector<std::string>& options,
                      const Settings& settings, const std::function<void()>& poll);

/// Starts what `assemble` would wait for, unless it is cached or every core has a compile.
cuda::HeadStart start_assembling(const std::string& source, const std::vector<std::string>& options,
                                 const Settings& settings);

/// To be called before the process exits, which would destroy the globals of NVRTC under a compile
/// that timed out and has yet to notice.
void wait_for_abandoned_compiles();

}  // namespace tilewire::runtime
