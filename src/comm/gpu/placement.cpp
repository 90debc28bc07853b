#include "comm/gpu/placement.h"

#include "comm/gpu/affinity.h"
#include "comm/gpu/links.h"
#include "support/format.h"
#include "support/warning.h"

namespace tilewire::comm {
namespace {

using driver::cuda;

bool are_first_gpus_linked(int count) {
  for (int gpu = 0; gpu < count; ++gpu) {
    for (int other = 0; other < gpu; ++other) {
      if (!are_linked(gpu, other)) return false;
    }
  }
  return true;
}

void enable_peer_access(const driver::Gpu& from, const driver::Gpu& to) {
  const driver::ContextScope scope(from);
  const int result = cuda().enable_peer_access.attempt(to.context, 0);
  if (result != driver::kPeerAccessAlreadyEnabled) cuda().enable_peer_access.check(result);
}

void place(Placement& placement, int first_pe, int count, int ordinal) {
  driver::Gpu& gpu = driver::Gpu::get(ordinal);
  const auto partitions = gpu.borrow_partitions(count);
  placement.leases.push_back(partitions);
  placement.leases.push_back(gpu.put_off_frees());
  for (int i = 0; i < count; ++i)
    placement.partitions[first_pe + i] = {&gpu, partitions->streams[i]};
}

void place_threads(Placement& placement, int n_pes) {
  const int current = driver::current_gpu();
  if (n_pes == 1 || n_pes > driver::gpu_count()) return place(placement, 0, n_pes, current);
  if (!are_first_gpus_linked(n_pes)) {
    static Warning warning;
    warning.print(
        format("all {} PEs share cuda:{}, because this machine's GPUs cannot run atomics on each "
               "other's memory; a GPU for each PE needs NVLink",
               n_pes, current));
    return place(placement, 0, n_pes, current);
  }
  for (int pe = 0; pe < n_pes; ++pe) place(placement, pe, 1, pe);
  for (const Placement::Partition& from : placement.partitions) {
    for (const Placement::Partition& to : placement.partitions) {
      if (from.gpu != to.gpu) enable_peer_access(*from.gpu, *to.gpu);
    }
  }
}

}  // namespace

Placement place_pes(sync::Rendezvous& rendezvous) {
  const int n_pes = rendezvous.n_pes();
  Placement placement{std::vector<Placement::Partition>(n_pes)};
  if (const std::optional<int> local_rank = rendezvous.agree_on_local_rank()) {
    const int ordinal = driver::current_gpu_or(*local_rank % driver::gpu_count());
    if (n_pes > 1) pin_process_near("/sys/bus/pci/devices/" + driver::bus_id_of(ordinal));
    place(placement, rendezvous.local_pes().front(), 1, ordinal);
  } else {
    place_threads(placement, n_pes);
  }
  return placement;
}

}  // namespace tilewire::comm
