#pragma once

#include <atomic>
#include <mutex>
#include <set>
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

  /// Each PE gets `scratch_bytes` of zeroed symmetric memory for tile collectives.
  GpuWorld(int n_pes, double timeout_seconds, std::size_t scratch_bytes);
  ~GpuWorld() override { close(); }

  [[nodiscard]] Device device(int pe) const override { return {members_[pe].gpu->ordinal}; }
  [[nodiscard]] driver::Stream stream(int pe) const { return members_[pe].stream; }
  [[nodiscard]] bool spans_gpus() const { return members_.front().gpu != members_.back().gpu; }
  [[nodiscard]] const Copy& scratch(int pe) const { return scratch_->copies[pe]; }

  /// What a kernel is told of its world. `kernel` is a number that names it in this process.
  device::World kernel_view(int pe, std::uint32_t kernel, const Explain& explain);

  /// Runs `enqueue`, which puts a kernel on the launch's stream, when and where that is safe.
  void submit(int pe, const Launch& launch, const std::function<void()>& enqueue);

  /// Runs `load_code`. If a kernel times out meanwhile, its error names this load as a cause.
  void load(int pe, const std::string& kernel_name, const std::function<void()>& load_code);

  /// Keeps an allocation until the world closes, because a graph holds its address.
  void keep(const Allocation& allocation);

  void barrier(int pe) override;
  void synchronize(int pe) override;
  void read(int pe, const ArrayView& from, std::byte* to) override;
  void write(int pe, const ArrayView& to, const std::byte* from) override;
  void zero(int pe, std::byte* address, std::size_t bytes) override;
  void enter(int pe) override;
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
    // A PE can be one barrier ahead of another that has yet to wait for its last event.
    std::array<driver::OwnedEvent, 2> barrier_events;
    unsigned barriers = 0;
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

  std::shared_ptr<std::byte> allocate_memory(int pe, std::size_t bytes) override;
  void free_dropped_memory() override;
  void meet(int pe, const std::string& call) override;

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
  std::shared_ptr<const Allocation> scratch_;
  std::atomic<bool> culprit_has_heard_ = false;

  mutable std::mutex mutex_;
  std::exception_ptr device_error_;
  std::unordered_map<std::uint32_t, Explain> explainers_;
  std::set<std::shared_ptr<const Allocation>> captured_;
};

}  // namespace tilewire::comm
