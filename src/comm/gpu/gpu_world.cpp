#include "comm/gpu/gpu_world.h"

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <utility>

#include "comm/gpu/affinity.h"
#include "support/format.h"
#include "support/warning.h"

namespace tilewire::comm {
namespace {

using driver::cuda;
using Clock = LaunchGate::Clock;

Clock::duration to_duration(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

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

bool launches_block() {
  static const bool blocking = [] {
    const char* value = std::getenv("CUDA_LAUNCH_BLOCKING");
    return value && std::string_view(value) == "1";
  }();
  return blocking;
}

}  // namespace

GpuWorld::GpuWorld(std::unique_ptr<Rendezvous> pes, ScratchBytes scratch_bytes, LinkOptions options)
    : World(std::move(pes)),
      members_(n_pes()),
      gate_(
          n_pes(), to_duration(timeout_seconds()), [this] { return threads().excuses_delay(); },
          [this] { return threads().is_compiling(); }),
      scratch_bytes_(scratch_bytes),
      link_options_(options) {
  for (int pe = 0; pe < n_pes(); ++pe) {
    if (rendezvous().is_local(pe)) local_pes_.push_back(pe);
  }
  GraphHolds::free_unneeded();
  const std::optional<int> local_rank = rendezvous().agree_on_local_rank();
  local_rank ? place_process(*local_rank) : place_threads();
  status_ = members_[local_pes_.front()].gpu->pinned_blocks.take(sizeof(Status));
  status() = {};
  // The PEs' streams follow no other, so this also puts them after the caller's earlier work.
  for (const int pe : local_pes_) members_[pe].gpu->synchronize();
  watcher_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
}

void GpuWorld::place_threads() {
  const int current = driver::current_gpu();
  if (n_pes() == 1 || n_pes() > driver::gpu_count()) return place(0, n_pes(), current);
  if (!are_first_gpus_linked(n_pes())) {
    static Warning warning;
    warning.print(
        format("all {} PEs share cuda:{}, because this machine's GPUs cannot run atomics on each "
               "other's memory; a GPU for each PE needs NVLink",
               n_pes(), current));
    return place(0, n_pes(), current);
  }
  for (int pe = 0; pe < n_pes(); ++pe) place(pe, 1, pe);
  for (const Member& from : members_) {
    for (const Member& to : members_) {
      if (from.gpu != to.gpu) enable_peer_access(*from.gpu, *to.gpu);
    }
  }
}

void GpuWorld::place_process(int local_rank) {
  const int pe = local_pes_.front();
  const int ordinal = driver::current_gpu_or(local_rank % driver::gpu_count());
  if (n_pes() > 1) pin_process_near("/sys/bus/pci/devices/" + driver::bus_id_of(ordinal));
  place(pe, 1, ordinal);
}

void GpuWorld::place(int first_pe, int count, int ordinal) {
  driver::Gpu& gpu = driver::Gpu::get(ordinal);
  const auto partitions = gpu.borrow_partitions(count);
  loans_.push_back(partitions);
  loans_.push_back(gpu.put_off_frees());
  for (int i = 0; i < count; ++i) {
    members_[first_pe + i].gpu = &gpu;
    members_[first_pe + i].stream = partitions->streams[i];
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
    member.side_streams.clear();
    member.last_serialized.reset();
    member.stream = member.gpu->utility_stream();
    has_graphs = member.graph_holds.release() || has_graphs;
  }
  watcher_ = {};
  World::close();
  status().delay_is_excused = 0;
  if (!has_graphs) {
    explainers_.clear();
    status_.reset();
  }
  loans_.clear();
}

std::shared_ptr<const Team> GpuWorld::enter(int pe) {
  Member& member = members_[pe];
  member.context = std::make_unique<driver::ContextScope>(*member.gpu);
  member.barrier_event = driver::make_event();
  member.links =
      find_links(Team{{0, 1, n_pes()}, this, pe}, *member.gpu, member.stream, link_options_);
  return World::enter(pe);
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
    const std::lock_guard lock(mutex_);
    fail_on_device(pe, std::current_exception());
  }
  if (!in_one_process()) World::leave(pe);
  members_[pe].context.reset();
}

std::string GpuWorld::transport(int pe) const {
  if (!in_one_process()) return heap(pe)->transport();
  return needs_system_scope() ? "peer access" : World::transport(pe);
}

bool GpuWorld::has_multicast(int pe) const {
  return whole_team(pe).scratch_copies->multicast_offset != ir::kNoCopy;
}

std::string GpuWorld::memory_domain(int pe) const {
  return heap(pe) ? heap(pe)->memory_domain() : World::memory_domain(pe);
}

std::string GpuWorld::multicast_domain(int pe) const {
  return has_multicast(pe) ? "the switch" : World::multicast_domain(pe);
}

// ---- Launches

device::World GpuWorld::kernel_view(int pe, std::uint32_t kernel, const Explain& explain) {
  {
    const std::lock_guard lock(mutex_);
    explainers_.try_emplace(kernel, explain);
  }
  return {.my_pe = pe,
          .kernel = kernel,
          .timeout_ns = static_cast<device::u64>(timeout_seconds() * 1e9),
          .dead = &status().dead,
          .failure = &status().failures[pe],
          .failure_claim = whole_team(pe).scratch_copies->epoch};  // the scratch counts no epochs
}

void GpuWorld::submit(int pe, const Launch& launch, const std::function<void()>& enqueue) {
  Member& member = members_[pe];
  if (launch.graph != nullptr) {
    member.graph_holds.add(status_);
    member.graph_holds.add(whole_team(pe).scratch_memory);
    member.graph_holds.attach_to(launch.graph);
    if (launch.can_wait) gate_.note_capture();
    return enqueue();
  }
  if (!launch.can_wait || !holds_launches()) {
    enqueue_in_order(member, launch, enqueue);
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
        enqueue_in_order(member, launch, enqueue);
      },
      [&] { throw_if_failed(pe); }, launch.kernel, launch.uses);
}

void GpuWorld::enqueue_in_order(Member& member, const Launch& launch,
                                const std::function<void()>& enqueue) {
  const bool on_side = launch.stream != member.stream;
  if (launch.is_serialized) {
    // Each must follow the last, whatever their streams.
    if (on_side && !member.last_serialized) {
      member.last_serialized = driver::make_event();
      cuda().record_event(member.last_serialized.get(), member.stream);
    }
    if (member.last_serialized) {
      cuda().wait_for_event(launch.stream, member.last_serialized.get(), 0);
    }
    if (!on_side) member.last_serialized.reset();
  }
  enqueue();
  if (!on_side) return;
  driver::OwnedEvent& latest = member.side_streams[launch.stream];
  if (!latest) latest = driver::make_event();
  cuda().record_event(latest.get(), launch.stream);
  if (launch.is_serialized) cuda().record_event(member.last_serialized.get(), launch.stream);
}

void GpuWorld::keep_for_graphs(int pe, void* address) {
  const Allocation* allocation = find(pe, {static_cast<std::byte*>(address)});
  if (allocation == nullptr) return;
  keep(pe, *allocation);
  members_[pe].graph_holds.add(allocation->shared_from_this());
}

void GpuWorld::load(int pe, const std::string& kernel_name,
                    const std::function<void()>& load_code) {
  const auto note = [&](const std::string& name) {
    const std::lock_guard lock(mutex_);
    members_[pe].slow_load = name;
  };
  note(kernel_name);
  load_code();
  // A load that was blocked ends only after the timeout that it caused.
  if (!std::atomic_ref(status().dead).load()) note("");
}

// ---- Order

std::vector<std::string> GpuWorld::meet(const Team& team, const std::string& what,
                                        std::string bytes) {
  const int pe = team.pe;
  gate_.note_host_collective(pe, team.id, team.size);
  try {
    return rendezvous().all_gather(pe, team, what, std::move(bytes),
                                   [&] { collect_kernel_failure(); });
  } catch (...) {
    fail(pe, std::current_exception());  // so that kernels hear of a timeout on the host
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

void GpuWorld::join_side_streams(Member& member) {
  for (const auto& [side, latest] : member.side_streams) {
    cuda().wait_for_event(member.stream, latest.get(), 0);
  }
  member.side_streams.clear();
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
  join_side_streams(member);
  cuda().record_event(member.barrier_event.get(), member.stream);
  World::barrier(team);
  for (int rank = 0; rank < team.size; ++rank) {
    if (rank == team.rank()) continue;
    cuda().wait_for_event(member.stream, members_[team.members()[rank]].barrier_event.get(), 0);
  }
  World::barrier(team);  // so that no event is recorded again before all have waited for it
}

void GpuWorld::drain(int pe) {
  Member& member = members_[pe];
  const driver::OutsideCapture scope(*member.gpu);
  refuse_capture(pe, "a call that waits for the stream");
  join_side_streams(member);
  await_stream_or_interrupt(pe);
  gate_.note_draining(pe, true);
  const int result = cuda().synchronize_stream.attempt(member.stream);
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
  if (!status_) return;
  for (const int other : local_pes_) members_[other].gpu->synchronize();
  const std::lock_guard lock(mutex_);
  for (const int other : local_pes_) {
    const std::optional<Error> error = recorded_failure(other);
    if (error && !failure()) throw Error(*error);
  }
}

// ---- Failure

void GpuWorld::fail(int pe, std::exception_ptr error) noexcept {
  World::fail(pe, std::move(error));
  if (status_) std::atomic_ref(status().dead).store(1);
}

/// The caller holds the lock.
void GpuWorld::fail_on_device(int pe, std::exception_ptr error) {
  if (!device_error_) device_error_ = error;
  fail(pe, std::move(error));
}

bool GpuWorld::has_unreported_failure() const {
  const std::lock_guard lock(mutex_);
  return device_error_ && failure()->error == device_error_ && !culprit_has_heard_;
}

/// A PE's thread may be blocked in the driver, behind a kernel that only this can end: it carries
/// failures between kernels and hosts, and tells kernels when a peer is merely compiling.
void GpuWorld::watch(const std::stop_token& stop) {
  constexpr auto kPeriod = std::chrono::milliseconds(10);
  std::mutex unshared;
  std::unique_lock lock(unshared);
  std::condition_variable_any never;
  while (!never.wait_for(lock, stop, kPeriod, [&] { return stop.stop_requested(); })) {
    try {
      collect_kernel_failure();
    } catch (...) {
      fail(-1, std::current_exception());
    }
    if (failure()) std::atomic_ref(status().dead).store(1);
    std::atomic_ref(status().delay_is_excused).store(threads().excuses_delay() ? 1 : 0);
  }
}

/// The caller holds the lock.
std::optional<Error> GpuWorld::recorded_failure(int pe) const {
  device::Failure& record = status().failures[pe];
  if (std::atomic_ref(record.kind).load() == device::FailureKind::none) return std::nullopt;
  const Error error = explainers_.at(record.kernel)(record, pe);
  std::string message = error.what();
  for (const int other : local_pes_) {
    if (error.kind() != ErrorKind::comm_timeout || members_[other].slow_load.empty()) continue;
    message += format(
        "\nMeanwhile PE {} was loading the kernel {}, and a load waits for all running kernels. "
        "Load it beforehand, with world.prepare.",
        other, members_[other].slow_load);
  }
  return Error(error.kind(), message, error.location());
}

void GpuWorld::collect_kernel_failure() {
  if (closed() || !std::atomic_ref(status().dead).load()) return;
  // The word may be seen a moment before the record that explains it.
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(1);
  while (!failure()) {
    for (const int pe : local_pes_) {
      const std::lock_guard lock(mutex_);
      if (failure()) return;
      if (const std::optional<Error> error = recorded_failure(pe)) {
        return fail_on_device(pe, std::make_exception_ptr(*error));
      }
    }
    if (Clock::now() > deadline) {
      throw Error(ErrorKind::internal, "A kernel stopped its world and did not say why");
    }
    std::this_thread::yield();
  }
}

void GpuWorld::throw_if_failed(int pe) {
  collect_kernel_failure();
  if (const auto first = failure(); first && first->pe == pe) {
    culprit_has_heard_ = true;
  } else if (first && !closed()) {
    // Its kernel may have seen its own side of the same trouble, such as a disagreement.
    const std::lock_guard lock(mutex_);
    if (const std::optional<Error> error = recorded_failure(pe)) throw Error(*error);
  }
  World::throw_if_failed(pe);
}

}  // namespace tilewire::comm
