#pragma once

#include <memory>
#include <vector>

#include "driver/gpu.h"
#include "sync/rendezvous.h"

namespace tilewire::comm {

/// Where the PEs of this process run.
struct Placement {
  struct Partition {
    driver::Gpu* gpu = nullptr;       // null for a PE of another process
    driver::Stream stream = nullptr;  // on the PE's share of the SMs
  };

  std::vector<Partition> partitions;  // by PE
  /// While they are held, the streams are the PEs' own, and the GPUs put off their frees.
  std::vector<std::shared_ptr<const void>> leases;
};

/// Collective. PEs that are threads get a GPU each if there are enough that can reach each other's
/// memory, and otherwise equal shares of the SMs of the current one. A PE that is a process takes
/// the current GPU or, if it has none, that of its rank on its machine.
Placement place_pes(sync::Rendezvous& rendezvous);

}  // namespace tilewire::comm
