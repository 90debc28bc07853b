#pragma once

#include "comm/world.h"
#include "cpu/debug_options.h"
#include "tilewire/error.h"

namespace tilewire::comm {

/// As `make_host_world`, with every launch checked or shuffled. `host_line` gives the line of the
/// program that the calling thread is at, for the reports that name a copy on the host.
std::shared_ptr<World> make_examined_world(int n_pes, double timeout_seconds,
                                           cpu::DebugOptions debug,
                                           std::function<Location()> host_line);

}  // namespace tilewire::comm
