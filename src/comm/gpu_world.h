#pragma once

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "comm/launch_gate.h"
#include "comm/world.h"
#include "driver/gpu.h"
#include "tilewire/device/abi.h"
#include "tilewire/error.h"

namespace tilewire::comm {

/// PEs that run kernels on GPUs of this process: one each if there are enough that can reach each
/// other's memory, and otherwise equal shares of the SMs of the current one.
class GpuWorld final : public World {
 public:
  /// Turns what a kernel recorded on a PE into an error.
  using Explain = std::function<Error(const device::Failure&, int pe)>;

  /// What a world must know of a launch to order it.
  struct Launch {
    driver::Stream stream = nullptr;
    bool captured = false;
    bool can_wait = false;
    bool has_collectives = false;
  };

  /// The bytes that the tile collectives of a team of some size need on each member.
  using ScratchBytes = std::size_t (*)(int team_size);

  GpuWorld(std::unique_ptr<Rendezvous> rendezvous, ScratchBytes scratch_bytes);
  ~GpuWorld() override { close(); }

  [[nodiscard]] Device device(int pe) const override { return {members_[pe].gpu->ordinal}; }
  [[nodiscard]] driver::Stream stream(int pe) const { return members_[pe].stream; }
  [[nodiscard]] bool spans_gpus() const { return members_.front().gpu != members_.back().gpu; }

  /// What a kernel is told of its world. `kernel` is a number that names it in this process.
  device::World kernel_view(int pe, std::uint32_t kernel, const Explain& explain);

  /// Runs `enqueue`, which puts a kernel on the launch's stream, when and where that is safe.
  void submit(int pe, const Launch& launch, const std::function<void()>& enqueue);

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

 private:
  struct Member {
    driver::Gpu* gpu = nullptr;
    driver::Stream stream = nullptr;
    std::unique_ptr<driver::ContextScope> context;  // while its thread is inside
    driver::OwnedEvent barrier_event;
    /// For each other stream that the PE has used since it last joined them, its latest launch.
    std::map<driver::Stream, driver::OwnedEvent> side_streams;
    /// The PE's latest launch with collectives, if that was not on its own stream.
    driver::OwnedEvent side_collective;
    std::string slow_load;  // guarded by `mutex_`
  };

  /// Host memory that kernels write.
  struct Status {
    alignas(128) std::uint32_t dead;
    alignas(128) device::Failure failures[kMaxPes];
  };

  Offer allocate_memory(int pe, std::size_t bytes) override;
  void free_dropped_memory(int pe) override;
  [[nodiscard]] std::size_t scratch_bytes(int team_size) const override {
    return scratch_bytes_(team_size);
  }
  std::vector<std::string> meet(const Team& team, const std::string& what,
                                std::string bytes) override;

  void place_pes();
  void enqueue_in_order(Member& member, const Launch& launch, const std::function<void()>& enqueue);
  void join_side_streams(Member& member);
  void drain(int pe);
  void refuse_capture(int pe, const char* call) const;
  void fail_on_device(int pe, std::exception_ptr error);
  [[nodiscard]] Status& status() const { return *reinterpret_cast<Status*>(status_.get()); }

  std::vector<Member> members_;
  LaunchGate gate_;
  std::vector<std::shared_ptr<const void>> loans_;  // of partitions, and the putting off of frees
  driver::Block status_;
  ScratchBytes scratch_bytes_;
  std::atomic<bool> culprit_has_heard_ = false;

  mutable std::mutex mutex_;
  std::exception_ptr device_error_;
  std::unordered_map<std::uint32_t, Explain> explainers_;
};

}  // namespace tilewire::comm
