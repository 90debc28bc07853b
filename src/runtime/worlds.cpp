#include "runtime/worlds.h"

#include <mutex>
#include <utility>

#include "cuda/launch/invocation.h"
#include "driver/nvshmem.h"
#include "runtime/checked_world.h"
#include "runtime/settings.h"
#include "support/format.h"

namespace tilewire::runtime {
namespace {

std::size_t scratch_bytes(int team_size, int sm_count) {
  return cuda::collective_scratch_bytes(team_size, cuda::collective_slots(sm_count));
}

std::mutex nvshmem_mutex;
auto& joined_nvshmem = *new std::shared_ptr<comm::NvshmemWorld>;  // a launch may outlast `main`

std::shared_ptr<comm::World> make_gpu_world(std::unique_ptr<sync::Rendezvous> rendezvous,
                                            std::optional<std::uint64_t> delay_seed) {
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

comm::NvshmemWorld* nvshmem_world(std::optional<int> gpu) {
  if (!driver::is_nvshmem_running()) return nullptr;
  const std::lock_guard lock(nvshmem_mutex);
  std::shared_ptr<comm::NvshmemWorld>& world = joined_nvshmem;
  if (world && world->closed()) return nullptr;  // in the child of a fork
  // It has ended and started again among other processes.
  if (world && (world->my_pe() != driver::nvshmem().my_pe() ||
                world->n_pes() != driver::nvshmem().n_pes())) {
    std::exchange(world, nullptr)->close();
  }
  if (!world) {
    world = comm::NvshmemWorld::join(driver::Gpu::get(gpu ? *gpu : driver::current_gpu()),
                                     scratch_bytes, nvshmem_timeout_seconds(),
                                     !unmapped_peers_requested());
    world->delay_seed = debug_options_requested().seed;
  }
  if (const int own = world->device(world->my_pe()).gpu; own != gpu.value_or(own)) {
    throw Error(
        ErrorKind::comm,
        format("NVSHMEM runs on cuda:{}, so a kernel on cuda:{} cannot join its PEs", own, *gpu));
  }
  return world.get();
}

void leave_nvshmem_world(bool ends_nvshmem) {
  const std::lock_guard lock(nvshmem_mutex);
  if (!joined_nvshmem || joined_nvshmem->closed()) return;
  const std::shared_ptr<comm::NvshmemWorld> world = std::exchange(joined_nvshmem, nullptr);
  driver::Gpu::get(world->device(world->my_pe()).gpu).synchronize();
  world->collect_kernel_failure();
  const bool is_unreported = world->has_unreported_failure();
  world->close();
  if (ends_nvshmem) world->release_nvshmem();
  if (is_unreported) world->rendezvous().throw_if_dead(world->my_pe());
}

}  // namespace tilewire::runtime
