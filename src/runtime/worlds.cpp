#include "runtime/worlds.h"

#include "comm/examined_world.h"
#include "comm/gpu/gpu_world.h"
#include "cuda/launch/invocation.h"
#include "runtime/settings.h"

namespace tilewire::runtime {

std::shared_ptr<comm::World> make_world(bool on_gpu, int n_pes, double timeout_seconds,
                                        cpu::DebugOptions debug,
                                        std::function<Location()> host_line) {
  if (on_gpu) {
    if (debug.check) {
      throw Error(ErrorKind::argument_value,
                  "The checker runs on the CPU, but this world is on the GPU");
    }
    return make_gpu_world(comm::make_thread_rendezvous(n_pes, timeout_seconds), debug.seed);
  }
  if (!debug) return comm::make_host_world(n_pes, timeout_seconds);
  return comm::make_examined_world(n_pes, timeout_seconds, debug, std::move(host_line));
}

std::shared_ptr<comm::World> make_gpu_world(std::unique_ptr<comm::Rendezvous> rendezvous,
                                            std::optional<std::uint64_t> delay_seed) {
  const auto scratch_bytes = [](int team_size, int sm_count) {
    return cuda::collective_scratch_bytes(team_size, cuda::collective_slots(sm_count));
  };
  const auto world =
      std::make_shared<comm::GpuWorld>(std::move(rendezvous), scratch_bytes,
                                       comm::LinkOptions{.multicast = !multicast_forbidden(),
                                                         .maps_peers = !unmapped_peers_requested(),
                                                         .team_heap_bytes = team_heap_bytes()});
  world->delay_seed = delay_seed;
  return world;
}

}  // namespace tilewire::runtime
