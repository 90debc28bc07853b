#pragma once

#include "comm/processes/network.h"
#include "driver/mpi.h"

namespace tilewire::comm {

/// Collective: a network over a private copy of `communicator`, whose ranks must be the job's PEs.
/// Without one it takes all the processes, and starts MPI if the program has not.
std::shared_ptr<Network> make_mpi_network(const Job& job, const driver::Mpi& mpi,
                                          std::optional<driver::Mpi::Handle> communicator,
                                          const sync::InterruptPoll& poll);

/// Finalises MPI if a network started it. That waits for every process, so it is left undone once a
/// network has lost a PE; the launcher then ends the job as this process exits. If the last network
/// closed after an error, it waits only for that job's timeout.
void finalize_mpi();

}  // namespace tilewire::comm
