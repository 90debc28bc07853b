#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <unordered_map>

#include "driver/gpu.h"
#include "sync/rendezvous.h"
#include "tilewire/device/abi.h"
#include "tilewire/error.h"

namespace tilewire::comm {

/// Carries failures between a world's kernels and its hosts, through pinned memory, and tells the
/// kernels when a peer is merely compiling. It has a thread of its own, since a PE's may be blocked
/// in the driver behind a kernel that only the abort flag can end. Thread-safe, but for `stop` and
/// `release`.
class Watchdog {
 public:
  /// Turns what a kernel recorded on a PE into an error.
  using Explain = std::function<Error(const device::Failure&, int pe)>;

  Watchdog(sync::Rendezvous& rendezvous, driver::Gpu& gpu);

  /// Where a kernel of `pe` finds the abort flag and records a failure. `kernel` is a number that
  /// names it in this process. `failure_claim` is left to the caller.
  device::World kernel_view(int pe, std::uint32_t kernel, const Explain& explain);
  /// The memory that such a view points to; null once it is released.
  [[nodiscard]] const driver::Block& memory() const { return memory_; }

  /// Runs `load_code`. If a kernel times out meanwhile, its error names this load as a cause.
  void load(int pe, const std::string& kernel_name, const std::function<void()>& load_code);

  /// Fails the world, and sets the abort flag, so that its kernels' waits fall through.
  void abort(int pe, std::exception_ptr error) noexcept;
  /// The same for an error that came from the GPU, and that `pe` has not seen.
  void abort_for_device_error(int pe, std::exception_ptr error);
  /// Makes what a kernel has recorded, if anything, the world's failure.
  void collect();
  /// Throws what a kernel of `pe` has recorded, if anything.
  void throw_if_recorded(int pe) const;

  /// Whether the world's failure came from the GPU, and `note_reported` has not been called.
  [[nodiscard]] bool has_unreported_failure() const;
  void note_reported() { is_reported_ = true; }

  /// Ends the thread. Graphs that are replayed later can still record failures.
  void stop();
  /// After `stop`, if no kernel will run again.
  void release();

 private:
  /// Kernels find `timeouts_suspended` in the word after `dead`.
  struct Status {
    alignas(128) std::uint32_t dead;
    std::uint32_t timeouts_suspended;
    alignas(128) device::Failure failures[sync::kMaxPes];
  };

  [[nodiscard]] Status& status() const { return *reinterpret_cast<Status*>(memory_.get()); }
  [[nodiscard]] bool is_aborted() const { return std::atomic_ref(status().dead).load() != 0; }
  void watch(const std::stop_token& stop);

  // These two need the lock.
  [[nodiscard]] std::optional<Error> recorded_failure(int pe) const;
  void note_device_error(int pe, std::exception_ptr error);

  sync::Rendezvous& rendezvous_;
  driver::Block memory_;
  std::atomic<bool> is_reported_ = false;

  mutable std::mutex mutex_;  // guards the next three
  std::exception_ptr device_error_;
  std::unordered_map<std::uint32_t, Explain> explainers_;
  std::map<int, std::string> loads_;  // the kernel that each PE is loading

  std::jthread thread_;
};

}  // namespace tilewire::comm
