#pragma once

#include <functional>
#include <memory>

#include "runtime/cpu_world.h"
#include "tilewire/error.h"

namespace tilewire::runtime {

/// A world of threads under the race checker. `host_line` gives the line of the program that the
/// calling thread is at, for the reports that name a copy on the host.
std::shared_ptr<CpuWorld> make_checked_world(std::unique_ptr<sync::Rendezvous> threads,
                                             std::optional<std::uint64_t> seed,
                                             std::function<Location()> host_line);

}  // namespace tilewire::runtime
