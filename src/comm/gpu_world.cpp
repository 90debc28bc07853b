#include "comm/gpu_world.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <utility>

#include "support/format.h"

namespace tilewire::comm {
namespace {

using driver::cuda;
using Clock = LaunchGate::Clock;

Clock::duration to_duration(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

/// Whether the first `count` GPUs can all run atomics on each other's memory.
bool are_peers(int count) {
  for (int from = 0; from < count; ++from) {
    for (int to = 0; to < count; ++to) {
      if (from == to) continue;
      for (auto needed : {driver::PeerAttribute::access, driver::PeerAttribute::native_atomics}) {
        int present = 0;
        cuda().peer_attribute(&present, needed, from, to);
        if (!present) return false;
      }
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

GpuWorld::GpuWorld(std::unique_ptr<Rendezvous> rendezvous, ScratchBytes scratch_bytes)
    : World(std::move(rendezvous)),
      members_(n_pes()),
      gate_(n_pes(), to_duration(timeout_seconds()), [this] { return threads().excuses_delay(); }),
      scratch_bytes_(scratch_bytes) {
  place_pes();
  status_ = members_.front().gpu->pinned_blocks.take(sizeof(Status));
  status() = {};
  // The PEs' streams follow no other, so this also puts them after the caller's earlier work.
  for (const Member& member : members_) member.gpu->synchronize();
}

void GpuWorld::place_pes() {
  const bool one_each = n_pes() > 1 && n_pes() <= driver::gpu_count() && are_peers(n_pes());
  const int pes_on_each = one_each ? 1 : n_pes();
  for (int first = 0; first < n_pes(); first += pes_on_each) {
    driver::Gpu& gpu = driver::Gpu::get(one_each ? first : driver::current_gpu());
    const auto partitions = gpu.borrow_partitions(pes_on_each);
    loans_.push_back(partitions);
    loans_.push_back(gpu.put_off_frees());
    for (int i = 0; i < pes_on_each; ++i) {
      members_[first + i].gpu = &gpu;
      members_[first + i].stream = partitions->streams[i];
    }
  }
  for (const Member& from : members_) {
    for (const Member& to : members_) {
      if (from.gpu != to.gpu) enable_peer_access(*from.gpu, *to.gpu);
    }
  }
}

void GpuWorld::close() {
  if (closed()) return;
  for (Member& member : members_) {
    try {
      member.gpu->synchronize();  // for graphs that were replayed on streams we never saw
    } catch (const Error&) {
      // The context has failed, and the PE that ran into that has reported it.
    }
    member.barrier_event.reset();
    member.side_streams.clear();
    member.side_collective.reset();
    member.stream = member.gpu->utility_stream();
  }
  World::close();
  explainers_.clear();
  status_.reset();
  loans_.clear();
}

std::shared_ptr<const Team> GpuWorld::enter(int pe) {
  members_[pe].context = std::make_unique<driver::ContextScope>(*members_[pe].gpu);
  members_[pe].barrier_event = driver::make_event();
  return World::enter(pe);
}

void GpuWorld::leave(int pe) noexcept {
  gate_.note_end(pe);
  World::leave(pe);
  try {
    drain(pe);
    collect_kernel_failure();
  } catch (...) {
    const std::lock_guard lock(mutex_);
    fail_on_device(pe, std::current_exception());
  }
  members_[pe].context.reset();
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
  if (launch.captured) return enqueue();
  Member& member = members_[pe];
  if (!launch.can_wait || n_pes() == 1) return enqueue_in_order(member, launch, enqueue);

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
      [&] { throw_if_failed(pe); });
}

void GpuWorld::enqueue_in_order(Member& member, const Launch& launch,
                                const std::function<void()>& enqueue) {
  const bool on_side = launch.stream != member.stream;
  if (launch.has_collectives) {
    // They share one scratch, so each must follow the last, whatever their streams.
    if (on_side && !member.side_collective) {
      member.side_collective = driver::make_event();
      cuda().record_event(member.side_collective.get(), member.stream);
    }
    if (member.side_collective) {
      cuda().wait_for_event(launch.stream, member.side_collective.get(), 0);
    }
    if (!on_side) member.side_collective.reset();
  }
  enqueue();
  if (!on_side) return;
  driver::OwnedEvent& latest = member.side_streams[launch.stream];
  if (!latest) latest = driver::make_event();
  cuda().record_event(latest.get(), launch.stream);
  if (launch.has_collectives) cuda().record_event(member.side_collective.get(), launch.stream);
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
  gate_.note_meeting(pe, team.id, team.size);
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

void GpuWorld::collect_kernel_failure() {
  if (closed() || !std::atomic_ref(status().dead).load()) return;
  // The word may be seen a moment before the record that explains it.
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(1);
  while (!failure()) {
    for (int pe = 0; pe < n_pes(); ++pe) {
      device::Failure& record = status().failures[pe];
      if (std::atomic_ref(record.kind).load() == device::FailureKind::none) continue;
      const std::lock_guard lock(mutex_);
      if (failure()) return;
      const Error error = explainers_.at(record.kernel)(record, pe);
      std::string message = error.what();
      for (int other = 0; other < n_pes() && error.kind() == ErrorKind::comm_timeout; ++other) {
        if (members_[other].slow_load.empty()) continue;
        message += format(
            "\nMeanwhile PE {} was loading the kernel {}, and a load waits for all running "
            "kernels. Load it beforehand, with world.prepare.",
            other, members_[other].slow_load);
      }
      return fail_on_device(
          pe, std::make_exception_ptr(Error(error.kind(), message, error.location())));
    }
    if (Clock::now() > deadline) {
      throw Error(ErrorKind::internal, "A kernel stopped its world and did not say why");
    }
    std::this_thread::yield();
  }
}

void GpuWorld::throw_if_failed(int pe) {
  collect_kernel_failure();
  if (const auto first = failure(); first && first->pe == pe) culprit_has_heard_ = true;
  World::throw_if_failed(pe);
}

// ---- Memory

World::Offer GpuWorld::allocate_memory(int pe, std::size_t bytes) {
  driver::Gpu* gpu = members_[pe].gpu;
  return {{static_cast<std::byte*>(gpu->allocate(bytes)),
           [gpu](std::byte* address) { gpu->free(address); }}};
}

void GpuWorld::free_dropped_memory(int pe) { members_[pe].gpu->free_pending(); }

void GpuWorld::zero(int pe, std::byte* address, std::size_t bytes) {
  const driver::ContextScope scope(*members_[pe].gpu);
  if (bytes > 0) cuda().fill_bytes(address, 0, bytes, stream(pe));
}

namespace {

/// A copy of pageable memory may wait inside the driver, where it would stop other PEs from
/// launching. So copies go through a pinned buffer, a piece at a time.
constexpr std::size_t kBounceBytes = 4 << 20;

/// Calls `piece(address, offset, bytes)` for parts of the view that together fill the buffer, then
/// `full(bytes)`, and so on to the end of the view.
template <class Piece, class Full>
void for_each_piece(const ArrayView& view, Piece piece, Full full) {
  std::size_t used = 0;
  for_each_run(view, [&](std::byte* run, std::size_t left) {
    while (left > 0) {
      const std::size_t bytes = std::min(left, kBounceBytes - used);
      piece(run, used, bytes);
      run += bytes;
      left -= bytes;
      used += bytes;
      if (used == kBounceBytes) full(std::exchange(used, 0));
    }
  });
  if (used > 0) full(used);
}

}  // namespace

void GpuWorld::read(int pe, const ArrayView& from, std::byte* to) {
  if (!closed()) synchronize(pe);
  const driver::OutsideCapture scope(*members_[pe].gpu);
  const driver::Block buffer = members_[pe].gpu->pinned_blocks.take(kBounceBytes);
  for_each_piece(
      from,
      [&](const std::byte* address, std::size_t offset, std::size_t bytes) {
        cuda().copy_to_host(buffer.get() + offset, address, bytes, stream(pe));
      },
      [&](std::size_t bytes) {
        cuda().synchronize_stream(stream(pe));
        std::memcpy(to, buffer.get(), bytes);
        to += bytes;
      });
}

void GpuWorld::write(int pe, const ArrayView& to, const std::byte* from) {
  if (!closed()) synchronize(pe);
  const driver::OutsideCapture scope(*members_[pe].gpu);
  const driver::Block buffer = members_[pe].gpu->pinned_blocks.take(kBounceBytes);
  for_each_piece(
      to,
      [&](std::byte* address, std::size_t offset, std::size_t bytes) {
        std::memcpy(buffer.get() + offset, from, bytes);
        from += bytes;
        cuda().copy_to_device(address, buffer.get() + offset, bytes, stream(pe));
      },
      [&](std::size_t /*bytes*/) { cuda().synchronize_stream(stream(pe)); });
}

}  // namespace tilewire::comm
