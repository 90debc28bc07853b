#include "runtime/worlds.h"

#include "comm/gpu/gpu_world.h"
#include "cuda/launch/invocation.h"
#include "runtime/checked_world.h"
#include "runtime/settings.h"

namespace tilewire::runtime {
namespace {

std::shared_ptr<comm::World> make_gpu_world(std::unique_ptr<sync::Rendezvous> rendezvous,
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

}  // namespace

std::shared_ptr<comm::World> make_world(bool on_gpu, int n_pes, double timeout_seconds,
                                        cpu::DebugOptions debug,
                                        std::function<Location()> host_line) {
  if (on_gpu && debug.check) {
    throw Error(ErrorKind::argument_value,
                "The checker runs on the CPU, but this world is on the GPU");
  }
  auto threads = sync::make_thread_rendezvous(n_pes, timeout_seconds);
  if (on_gpu) return make_gpu_world(std::move(threads), debug.seed);
  if (debug.check) return make_checked_world(std::move(threads), debug.seed, std::move(host_line));
  return std::make_shared<CpuWorld>(std::move(threads), debug);
}

std::shared_ptr<comm::World> make_process_world(std::unique_ptr<sync::Rendezvous> processes,
                                                bool on_gpu,
                                                std::optional<std::uint64_t> delay_seed) {
  if (on_gpu) return make_gpu_world(std::move(processes), delay_seed);
  return std::make_shared<CpuWorld>(std::move(processes));
}

}  // namespace tilewire::runtime
