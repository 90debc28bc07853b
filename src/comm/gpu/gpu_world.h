#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "comm/gpu/graph_holds.h"
#include "comm/gpu/launch_gate.h"
#include "comm/gpu/links.h"
#include "comm/gpu/placement.h"
#include "comm/gpu/stream_order.h"
#include "comm/gpu/watchdog.h"
#include "comm/world.h"

namespace tilewire::comm {

/// PEs that run kernels on GPUs. It orders their launches against each other and against the host.
class GpuWorld : public World {
 public:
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

  GpuWorld(std::unique_ptr<sync::Rendezvous> rendezvous, ScratchBytes scratch_bytes,
           LinkOptions options);
  ~GpuWorld() override { GpuWorld::close(); }

  [[nodiscard]] Device device(int pe) const override { return {members_[pe].gpu->ordinal}; }
  [[nodiscard]] driver::Stream stream(int pe) const { return members_[pe].streams.main(); }
  [[nodiscard]] std::string transport(int pe) const override;
  [[nodiscard]] std::string multicast_domain(int pe) const override;

  /// False where the PEs are partitions of one GPU.
  [[nodiscard]] bool needs_system_scope() const {
    return members_.front().gpu != members_.back().gpu || !in_one_process();
  }
  [[nodiscard]] bool has_multicast(int pe) const;
  /// Null unless the PEs talk through NVSHMEM.
  [[nodiscard]] const device::Network* network(int pe) const { return members_[pe].network; }
  [[nodiscard]] int smallest_sm_count(int pe) const { return members_[pe].smallest_sm_count; }
  [[nodiscard]] bool is_on_one_gpu(int pe) const { return members_[pe].is_on_one_gpu; }

  /// While a PE has one, its kernels emulate that link. Its clocks must outlast them.
  [[nodiscard]] const std::optional<device::LinkModel>& emulated_link(int pe) const {
    return members_[pe].emulated_link;
  }
  void emulate_link(int pe, std::optional<device::LinkModel> link) {
    members_[pe].emulated_link = link;
  }

  /// What a kernel is told of its world. `kernel` is a number that names it in this process.
  device::World kernel_view(int pe, std::uint32_t kernel, const Watchdog::Explain& explain);

  /// The team of all PEs, with its scratch, for a launch that may be being captured.
  virtual const Team& team_for_collectives(int pe, bool /*is_captured*/) { return whole_team(pe); }

  /// Whether this process has several PEs, whose launches then pass a `LaunchGate`.
  [[nodiscard]] bool holds_launches() const { return local_pes_.size() > 1; }

  /// Runs `enqueue`, which puts a kernel on the launch's stream, when and where that is safe.
  virtual void submit(int pe, const Launch& launch, const std::function<void()>& enqueue);

  /// Keeps the allocation at `address`, if there is one, for a launch that is being captured.
  void keep_for_graphs(int pe, void* address);

  /// As `Watchdog::load`.
  void load(int pe, const std::string& kernel_name, const std::function<void()>& load_code) {
    watchdog_.load(pe, kernel_name, load_code);
  }

  void barrier(const Team& team) override;
  void synchronize(int pe) override;
  void read(int pe, const ArrayView& from, std::byte* to) override;
  void write(int pe, const ArrayView& to, const std::byte* from) override;
  void zero(int pe, std::byte* address, std::size_t bytes) override;
  std::shared_ptr<const Team> enter_detached(int pe) override;
  void leave(int pe) noexcept override;
  void fail(int pe, std::exception_ptr error) noexcept override { watchdog_.abort(pe, error); }
  void throw_if_failed(int pe) override;
  [[nodiscard]] bool has_unreported_failure() const override {
    return watchdog_.has_unreported_failure();
  }
  void collect_kernel_failure() override {
    if (!closed()) watchdog_.collect();
  }
  void close() override;

  /// If it is set before the first launch, kernels add random delays.
  std::optional<std::uint64_t> delay_seed;

 protected:
  using PlacePes = std::function<Placement(sync::Rendezvous&)>;

  GpuWorld(std::unique_ptr<sync::Rendezvous> rendezvous, ScratchBytes scratch_bytes,
           LinkOptions options, const PlacePes& place);

  /// Empty for a PE of another process.
  struct Member {
    driver::Gpu* gpu = nullptr;
    StreamOrder streams;
    std::unique_ptr<driver::ContextScope> context;  // while its thread is inside
    driver::OwnedEvent barrier_event;
    GraphHolds graph_holds;
    const device::Network* network = nullptr;
    std::optional<device::LinkModel> emulated_link;
    int smallest_sm_count = 0;
    bool is_on_one_gpu = false;
  };

  [[nodiscard]] Member& member(int pe) { return members_[pe]; }
  /// A zeroed word of the PE's GPU, for `device::World`.
  [[nodiscard]] virtual std::uint32_t* failure_claim(int pe) const {
    return whole_team(pe).scratch_copies->epoch;  // the scratch counts no epochs
  }
  [[nodiscard]] std::size_t scratch_bytes(const Team& team) const override {
    return scratch_bytes_(team.size, smallest_sm_count(team.pe));
  }

 private:
  std::unique_ptr<Allocator> attach(const Team& everyone) override;
  void note_drops(int pe, std::span<const std::int64_t> ids) override { gate_.forget(pe, ids); }
  std::vector<std::string> all_gather(const Team& team, const std::string& what,
                                      std::string bytes) override;

  [[nodiscard]] bool in_one_process() const { return std::ssize(local_pes_) == n_pes(); }
  void drain(int pe);
  /// `synchronize`, for a world that may be closed.
  void await_launches(int pe);
  void refuse_capture(int pe, const char* call) const;

  const std::vector<int> local_pes_;
  const ScratchBytes scratch_bytes_;
  const LinkOptions link_options_;
  Placement placement_;
  std::vector<Member> members_;
  LaunchGate gate_;
  Watchdog watchdog_;
};

}  // namespace tilewire::comm
