#include "comm/gpu/nvshmem_job.h"

#include <algorithm>
#include <cstdlib>
#include <set>

#include "comm/gpu/nvshmem_transport.h"
#include "driver/linker.h"
#include "driver/nvshmem.h"
#include "support/format.h"
#include "support/packing.h"

namespace tilewire::comm {
namespace {

using driver::nvshmem;

constexpr const char* kStart = "the start of NVSHMEM";

void check(int result, const char* step) {
  if (result == 0) return;
  throw Error(ErrorKind::comm,
              format("{} failed with error {}; NVSHMEM_DEBUG=INFO shows more", step, result));
}

bool has_own_bootstrap() { return !is_set_to("NVSHMEM_BOOTSTRAP", "UID", true); }

/// NVSHMEM's own start waits for ever for a PE that is not at the same step, so they meet first.
bool is_running(const Team& everyone) {
  const std::vector<std::string> states = everyone.run_collective(kStart, [] {
    driver::linker();
    if (nvshmem().status() >= driver::Nvshmem::kInitialised) return nvshmem().version + ", running";
    return nvshmem().version + (has_own_bootstrap() ? " with NVSHMEM_BOOTSTRAP" : "");
  });
  for (int pe = 1; pe < everyone.size; ++pe) {
    if (states[pe] == states[0]) continue;
    throw Error(ErrorKind::comm,
                format("PE 0 has NVSHMEM {}, but PE {} has {}", states[0], pe, states[pe]));
  }
  return states[0].ends_with("running");
}

void start(const Team& everyone) {
  // Otherwise it looks for an interface with an outside address, which a machine may not have.
  if (everyone.rendezvous().are_neighbours(everyone)) {
    setenv("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo", /*overwrite=*/0);
  } else {
    choose_network_transport(everyone, kStart);
  }

  // A start that has failed leaves it half built, and it cannot be ended.
  static bool is_half_built = false;
  const bool uses_id = !has_own_bootstrap();
  const std::vector<std::string> ids = everyone.run_collective(kStart, [&] {
    if (is_half_built) throw Error(ErrorKind::comm, "NVSHMEM failed to start in an earlier world");
    driver::NvshmemId id;
    if (uses_id && everyone.pe == 0) check(nvshmem().make_id(&id), "nvshmemx_get_uniqueid");
    return pack(id);
  });
  everyone.run_collective(kStart, [&] {
    // Opening every NIC takes long enough to look like a PE that is late.
    const std::shared_ptr<void> no_timeouts = everyone.rendezvous().compiles().begin();
    static driver::NvshmemId id;  // NVSHMEM keeps its address
    driver::NvshmemAttributes attributes;
    id = unpack<driver::NvshmemId>(ids.front());
    if (uses_id) {
      check(nvshmem().set_id(everyone.pe, everyone.size, &id, &attributes),
            "nvshmemx_set_attr_uniqueid_args");
    }
    check(nvshmem().init(uses_id ? driver::Nvshmem::kInitWithId : 0, &attributes),
          "nvshmemx_hostlib_init_attr");
    // That succeeds once the PEs have met, and the first allocation would then end the process.
    is_half_built = nvshmem().status() < driver::Nvshmem::kInitialised;
    if (!is_half_built) return "";
    throw Error(ErrorKind::comm,
                "NVSHMEM could not set up its heap and transports, as when the machines have no "
                "RDMA; NVSHMEM_DEBUG=INFO shows more");
  });
}

}  // namespace

std::vector<int> join_nvshmem(const Team& everyone, const driver::Gpu& gpu) {
  static bool is_held = false;
  if (!is_running(everyone)) {
    start(everyone);
  } else if (!is_held) {
    // It counts its users, so the program's own finalisation now leaves it running.
    driver::NvshmemAttributes attributes;
    check(nvshmem().init(0, &attributes), "nvshmemx_hostlib_init_attr");
  }
  is_held = true;
  std::vector<int> numbers;
  for (const std::string& number : everyone.run_collective(kStart, [&] {
         static const int first_gpu = gpu.ordinal;
         if (gpu.ordinal != first_gpu)
           throw Error(ErrorKind::comm, format("NVSHMEM already runs on cuda:{}", first_gpu));
         if (nvshmem().n_pes() != everyone.size) {
           throw Error(ErrorKind::comm,
                       format("NVSHMEM runs among {} processes, and this world has {}",
                              nvshmem().n_pes(), everyone.size));
         }
         return pack(nvshmem().my_pe());
       })) {
    numbers.push_back(unpack<int>(number));
  }
  if (std::set(numbers.begin(), numbers.end()).size() < numbers.size())
    throw Error(ErrorKind::comm, "the PEs belong to different jobs of NVSHMEM");
  return numbers;
}

}  // namespace tilewire::comm
