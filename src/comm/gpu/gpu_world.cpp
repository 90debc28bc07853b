#include "comm/gpu/gpu_world.h"

#include <cstdlib>

#include "comm/gpu/staged_copy.h"
#include "support/format.h"

namespace tilewire::comm {
namespace {

using driver::cuda;
using Clock = LaunchGate::Clock;

Clock::duration to_duration(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

/// What their graphs held is freed first, since a placement puts off frees.
Placement place_after_earlier_worlds(sync::Rendezvous& rendezvous) {
  GraphHolds::free_unneeded();
  return place_pes(rendezvous);
}

bool launches_block() {
  static const bool blocking = [] {
    const char* value = std::getenv("CUDA_LAUNCH_BLOCKING");
    return value && std::string_view(value) == "1";
  }();
  return blocking;
}

}  // namespace

GpuWorld::GpuWorld(std::unique_ptr<sync::Rendezvous> pes, ScratchBytes scratch_bytes,
                   LinkOptions options)
    : GpuWorld(std::move(pes), scratch_bytes, options, place_after_earlier_worlds) {
  // The PEs' streams follow no other, so this puts them after the caller's earlier work.
  for (const int pe : local_pes_) members_[pe].gpu->synchronize();
}

GpuWorld::GpuWorld(std::unique_ptr<sync::Rendezvous> pes, ScratchBytes scratch_bytes,
                   LinkOptions options, const PlacePes& place)
    : World(std::move(pes)),
      local_pes_(rendezvous().local_pes()),
      scratch_bytes_(scratch_bytes),
      link_options_(options),
      placement_(place(rendezvous())),
      members_(n_pes()),
      gate_(
          n_pes(), to_duration(timeout_seconds()),
          [this] { return rendezvous().compiles().suspends_timeouts(); },
          [this] { return rendezvous().compiles().is_compiling(); }),
      watchdog_(rendezvous(), *placement_.partitions[local_pes_.front()].gpu) {
  for (const int pe : local_pes_) {
    const auto [gpu, stream] = placement_.partitions[pe];
    members_[pe].gpu = gpu;
    members_[pe].streams = StreamOrder(stream);
  }
}

void GpuWorld::close() {
  if (closed()) return;
  bool has_graphs = false;
  for (const int pe : local_pes_) {
    Member& member = members_[pe];
    try {
      member.gpu->synchronize();  // for graphs that were replayed on streams we never saw
    } catch (const Error&) {
      // The context has failed, and the PE that ran into that has reported it.
    }
    member.barrier_event.reset();
    member.streams = StreamOrder(member.gpu->utility_stream());
    has_graphs = member.graph_holds.release() || has_graphs;
  }
  watchdog_.stop();
  World::close();
  if (!has_graphs) watchdog_.release();
  placement_ = {};
}

std::unique_ptr<Allocator> GpuWorld::attach(const Team& everyone) {
  Member& member = members_[everyone.pe];
  member.context = std::make_unique<driver::ContextScope>(*member.gpu);
  member.barrier_event = driver::make_event();
  Links links = find_links(everyone, *member.gpu, member.streams.main(), link_options_);
  member.network = links.allocator->network();
  member.smallest_sm_count = links.smallest_sm_count;
  member.is_on_one_gpu = links.is_on_one_gpu;
  return std::move(links.allocator);
}

std::shared_ptr<const Team> GpuWorld::enter_detached(int pe) {
  std::shared_ptr<const Team> everyone = World::enter_detached(pe);
  members_[pe].context.reset();
  return everyone;
}

void GpuWorld::leave(int pe) noexcept {
  gate_.note_end(pe);
  // Threads say so first, so that a deadlock with their kernels is seen at once. A process says so
  // last, since its peers then take it that all went well.
  if (in_one_process()) World::leave(pe);
  try {
    drain(pe);
    collect_kernel_failure();
  } catch (...) {
    watchdog_.abort_for_device_error(pe, std::current_exception());
  }
  if (!in_one_process()) World::leave(pe);
  members_[pe].context.reset();
}

std::string GpuWorld::transport(int pe) const {
  if (!in_one_process()) return World::transport(pe);
  return needs_system_scope() ? "peer access" : "one address space";
}

bool GpuWorld::has_multicast(int pe) const {
  const ir::Symmetric* scratch = whole_team(pe).scratch_copies;
  return scratch != nullptr && scratch->multicast_offset != ir::kNoCopy;
}

std::string GpuWorld::multicast_domain(int pe) const {
  return has_multicast(pe) ? "the switch" : World::multicast_domain(pe);
}

// ---- Launches

device::World GpuWorld::kernel_view(int pe, std::uint32_t kernel,
                                    const Watchdog::Explain& explain) {
  device::World view = watchdog_.kernel_view(pe, kernel, explain);
  view.failure_claim = failure_claim(pe);
  return view;
}

void GpuWorld::submit(int pe, const Launch& launch, const std::function<void()>& enqueue) {
  Member& member = members_[pe];
  if (launch.graph != nullptr) {
    member.graph_holds.add(watchdog_.memory());
    member.graph_holds.add(whole_team(pe).scratch_memory);
    member.graph_holds.attach_to(launch.graph);
    if (launch.can_wait) gate_.note_capture();
    return enqueue();
  }
  if (!launch.can_wait || !holds_launches()) {
    member.streams.enqueue(launch.stream, launch.is_serialized, enqueue);
    if (!launch.uses.empty()) gate_.note_signals(pe, launch.uses);
    return;
  }

  if (reinterpret_cast<std::uintptr_t>(launch.stream) <= driver::kPerThreadStream) {
    throw Error(ErrorKind::comm,
                format("PE {}: a kernel that waits for other PEs cannot run on a default stream, "
                       "where it would block them; launch it on world.stream",
                       pe));
  }
  if (launches_block()) {
    throw Error(ErrorKind::comm,
                format("PE {}: a kernel that waits for other PEs must run together with theirs; "
                       "unset CUDA_LAUNCH_BLOCKING",
                       pe));
  }
  gate_.pass(
      pe,
      [&] {
        const driver::ContextScope scope(*member.gpu);
        member.streams.enqueue(launch.stream, launch.is_serialized, enqueue);
      },
      [&] { throw_if_failed(pe); }, launch.kernel, launch.uses);
}

void GpuWorld::keep_for_graphs(int pe, void* address) {
  const Allocation* allocation = heap(pe).find({static_cast<std::byte*>(address)});
  if (allocation == nullptr) return;
  heap(pe).keep(*allocation);
  members_[pe].graph_holds.add(allocation->shared_from_this());
}

// ---- Order

std::vector<std::string> GpuWorld::all_gather(const Team& team, const std::string& what,
                                              std::string bytes) {
  const int pe = team.pe;
  gate_.note_host_collective(pe, team.id, team.size);
  try {
    return rendezvous().all_gather(pe, team, what, std::move(bytes),
                                   [&] { collect_kernel_failure(); });
  } catch (...) {
    fail(pe, std::current_exception());  // so that kernels learn of a timeout on the host
    throw_if_failed(pe);
    throw;
  }
}

void GpuWorld::refuse_capture(int pe, const char* call) const {
  if (!driver::capturing_graph(stream(pe))) return;
  throw Error(ErrorKind::comm,
              format("PE {}: {} cannot be captured in a CUDA graph; in a graph, order the PEs from "
                     "inside the kernels",
                     pe, call));
}

void GpuWorld::barrier(const Team& team) {
  throw_if_failed(team.pe);
  Member& member = members_[team.pe];
  const driver::ContextScope scope(*member.gpu);
  refuse_capture(team.pe, "a barrier on the host");
  if (!in_one_process()) {
    drain(team.pe);
    return World::barrier(team);
  }
  member.streams.join();
  cuda().record_event(member.barrier_event.get(), member.streams.main());
  World::barrier(team);
  for (int rank = 0; rank < team.size; ++rank) {
    if (rank == team.rank()) continue;
    cuda().wait_for_event(member.streams.main(), members_[team.members()[rank]].barrier_event.get(),
                          0);
  }
  World::barrier(team);  // so that no event is recorded again before all have waited for it
}

void GpuWorld::drain(int pe) {
  Member& member = members_[pe];
  const driver::OutsideCapture scope(*member.gpu);
  refuse_capture(pe, "a call that waits for the stream");
  member.streams.join();
  if (const sync::InterruptPoll* poll = rendezvous().interrupt_poll(); poll && !failure()) {
    member.streams.poll_until_idle([&] {
      try {
        (*poll)();
      } catch (...) {
        fail(pe, std::current_exception());  // so that the kernels' waits fall through
        throw;
      }
    });
  }
  gate_.note_draining(pe, true);
  const int result = cuda().synchronize_stream.attempt(member.streams.main());
  gate_.note_draining(pe, false);
  cuda().synchronize_stream.check(result);
}

void GpuWorld::synchronize(int pe) {
  throw_if_failed(pe);
  drain(pe);
  throw_if_failed(pe);
}

void GpuWorld::await_launches(int pe) {
  if (!closed()) return synchronize(pe);
  if (!watchdog_.memory()) return;
  for (const int other : local_pes_) members_[other].gpu->synchronize();
  if (failure()) return;
  for (const int other : local_pes_) watchdog_.throw_if_recorded(other);
}

void GpuWorld::throw_if_failed(int pe) {
  collect_kernel_failure();
  if (const auto first = failure(); first && first->pe == pe) {
    watchdog_.note_reported();
  } else if (first && !closed()) {
    // Its kernel may have seen its own side of the same trouble, such as a disagreement.
    watchdog_.throw_if_recorded(pe);
  }
  World::throw_if_failed(pe);
}

// ---- Memory

void GpuWorld::read(int pe, const ArrayView& from, std::byte* to) {
  await_launches(pe);
  copy_to_host(*members_[pe].gpu, stream(pe), from, to);
}

void GpuWorld::write(int pe, const ArrayView& to, const std::byte* from) {
  await_launches(pe);
  copy_to_device(*members_[pe].gpu, stream(pe), to, from);
}

void GpuWorld::zero(int pe, std::byte* address, std::size_t bytes) {
  const driver::ContextScope scope(*members_[pe].gpu);
  if (bytes > 0) cuda().fill_bytes(address, 0, bytes, stream(pe));
}

}  // namespace tilewire::comm
