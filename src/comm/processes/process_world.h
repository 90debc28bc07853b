#pragma once

#include "comm/processes/process_rendezvous.h"
#include "comm/world.h"

namespace tilewire::comm {

/// PEs that are processes, and run kernels on the CPU.
std::shared_ptr<World> make_process_world(std::unique_ptr<ProcessRendezvous> rendezvous);

}  // namespace tilewire::comm
