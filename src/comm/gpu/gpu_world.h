#pragma once

#include <atomic>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "comm/gpu/graph_holds.h"
#include "comm/gpu/launch_gate.h"
#include "comm/gpu/links.h"
#include "comm/world.h"
#include "driver/gpu.h"
#include "tilewire/device/abi.h"
#include "tilewire/error.h"

namespace tilewire::comm {

/// PEs that run kernels on GPUs. Those of one process get one each if there are enough that can
/// reach each other's memory, and otherwise equal shares of the SMs of the current one. A PE that
/// is a process takes the current GPU or, if it has none, that of its rank on its machine.
class GpuWorld final : public World {
 public:
  /// Turns what a kernel recorded on a PE into an error.
  using Explain = std::function<Error(const device::Failure&, int pe)>;

  /// What a world must know of a launch to order it.
  struct Launch {
    driver::Stream stream = nullptr;
    driver::Graph graph = nullptr;  // into which it is captured
    bool can_wait = false;
    /// It uses what the PE's launches share: the scratch of collectives, or an epoch.
    bool is_serialized = false;
    /// Needed only where `holds_launches`.
    ChannelUses uses;
    std::uint32_t kernel = 0;  // as in `kernel_view`
  };

  /// The bytes that the tile collectives of a team need on each member, where the smallest PE has
  /// `sm_count` SMs.
  using ScratchBytes = std::size_t (*)(int team_size, int sm_count);

  GpuWorld(std::unique_ptr<Rendezvous> rendezvous, ScratchBytes scratch_bytes, LinkOptions options);
  ~GpuWorld() override { close(); }

  [[nodiscard]] Device device(int pe) const override { return {members_[pe].gpu->ordinal}; }
  [[nodiscard]] driver::Stream stream(int pe) const { return members_[pe].stream; }
  [[nodiscard]] std::string transport(int pe) const override;
  [[nodiscard]] std::string memory_domain(int pe) const override;
  [[nodiscard]] std::string multicast_domain(int pe) const override;

  /// False where the PEs are partitions of one GPU.
  [[nodiscard]] bool needs_system_scope() const {
    return members_.front().gpu != members_.back().gpu || !in_one_process();
  }
  [[nodiscard]] bool has_multicast(int pe) const;
  /// Null unless the PEs talk through NVSHMEM.
  [[nodiscard]] const device::Network* network(int pe) const {
    return heap(pe) ? heap(pe)->network() : nullptr;
  }
  [[nodiscard]] int smallest_sm_count(int pe) const { return members_[pe].links.smallest_sm_count; }

  /// What a kernel is told of its world. `kernel` is a number that names it in this process.
  device::World kernel_view(int pe, std::uint32_t kernel, const Explain& explain);

  /// Whether this process has several PEs, whose launches then pass a `LaunchGate`.
  [[nodiscard]] bool holds_launches() const { return local_pes_.size() > 1; }

  /// Runs `enqueue`, which puts a kernel on the launch's stream, when and where that is safe.
  void submit(int pe, const Launch& launch, const std::function<void()>& enqueue);

  /// Keeps the allocation at `address`, if there is one, for a launch that is being captured.
  void keep_for_graphs(int pe, void* address);

  /// Runs `load_code`. If a kernel times out meanwhile, its error names this load as a cause.
  void load(int pe, const std::string& kernel_name, const std::function<void()>& load_code);

  void barrier(const Team& team) override;
  void synchronize(int pe) override;
  void read(int pe, const ArrayView& from, std::byte* to) override;
  void write(int pe, const ArrayView& to, const std::byte* from) override;
  void zero(int pe, std::byte* address, std::size_t bytes) override;
  std::shared_ptr<const Team> enter(int pe) override;
  void leave(int pe) noexcept override;
  void fail(int pe, std::exception_ptr error) noexcept override;
  void throw_if_failed(int pe) override;
  [[nodiscard]] bool has_unreported_failure() const override;
  void collect_kernel_failure() override;
  void close() override;

  /// If it is set before the first launch, kernels linger at random.
  std::optional<std::uint64_t> delay_seed;

 private:
  /// Empty for a PE of another process.
  struct Member {
    driver::Gpu* gpu = nullptr;
    driver::Stream stream = nullptr;
    Links links;
    std::unique_ptr<driver::ContextScope> context;  // while its thread is inside
    driver::OwnedEvent barrier_event;
    /// For each other stream that the PE has used since it last joined them, its latest launch.
    std::map<driver::Stream, driver::OwnedEvent> side_streams;
    /// The PE's latest launch that takes turns, if that was not on its own stream.
    driver::OwnedEvent last_serialized;
    GraphHolds graph_holds;
    std::string slow_load;  // guarded by `mutex_`
  };

  /// Host memory that kernels read and write.
  struct Status {
    alignas(128) std::uint32_t dead;
    std::uint32_t delay_is_excused;
    alignas(128) device::Failure failures[kMaxPes];
  };

  void make_room(const Team& team, const std::string& call, std::size_t bytes) override;
  Offer allocate_memory(int pe, std::size_t bytes) override;
  std::vector<std::shared_ptr<std::byte>> map_buffers(const Team& team, const std::string& call,
                                                      Extent mine) override;
  std::vector<std::shared_ptr<std::byte>> map_memory(const Team& team, const Offer& mine,
                                                     const std::vector<std::string>& handles,
                                                     std::size_t bytes) override;
  void complete_allocation(const Team& team, const std::string& call,
                           Allocation& allocation) override;
  [[nodiscard]] std::size_t segment_bytes(int pe) const override;
  void note_drops(int pe, std::span<const std::int64_t> ids) override { gate_.forget(pe, ids); }
  void free_dropped_memory(int pe) override;
  [[nodiscard]] std::size_t scratch_bytes(const Team& team) const override {
    return scratch_bytes_(team.size, smallest_sm_count(team.pe));
  }
  std::vector<std::string> meet(const Team& team, const std::string& what,
                                std::string bytes) override;

  [[nodiscard]] bool in_one_process() const { return std::ssize(local_pes_) == n_pes(); }
  [[nodiscard]] GpuAllocator* heap(int pe) const { return members_[pe].links.heap.get(); }
  void place_threads();
  void place_process(int local_rank);
  void place(int first_pe, int count, int ordinal);
  void watch(const std::stop_token& stop);
  [[nodiscard]] std::optional<Error> recorded_failure(int pe) const;
  void enqueue_in_order(Member& member, const Launch& launch, const std::function<void()>& enqueue);
  void join_side_streams(Member& member);
  void drain(int pe);
  /// `synchronize`, for a world that may be closed.
  void await_launches(int pe);
  /// Returns at once where nothing interrupts the PE's own thread.
  void await_stream_or_interrupt(int pe);
  void refuse_capture(int pe, const char* call) const;
  void fail_on_device(int pe, std::exception_ptr error);
  [[nodiscard]] Status& status() const { return *reinterpret_cast<Status*>(status_.get()); }

  std::vector<Member> members_;
  std::vector<int> local_pes_;
  LaunchGate gate_;
  std::vector<std::shared_ptr<const void>> loans_;  // of partitions, and the putting off of frees
  driver::Block status_;  // in a closed world, only if graphs have outlived it
  ScratchBytes scratch_bytes_;
  LinkOptions link_options_;
  std::atomic<bool> culprit_has_heard_ = false;

  mutable std::mutex mutex_;
  std::exception_ptr device_error_;
  std::unordered_map<std::uint32_t, Explain> explainers_;
  std::jthread watcher_;
};

}  // namespace tilewire::comm
