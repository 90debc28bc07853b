#pragma once

#include <atomic>
#include <memory>

#include "sync/wait.h"

namespace tilewire::sync {

/// Knows whether a PE of a world is compiling, since the others' waits for it must not time out.
/// Thread-safe.
class CompileTracker {
 public:
  explicit CompileTracker(double timeout_seconds) : timeout_seconds_(timeout_seconds) {}

  /// A PE of this process is compiling while anyone holds the result.
  [[nodiscard]] std::shared_ptr<void> begin() {
    ++running_;
    return {nullptr, [this](void*) {
              last_seen_ = Clock::now();
              --running_;
            }};
  }

  /// Says that a PE of another process is compiling.
  void note_remote() { last_seen_ = Clock::now(); }

  /// Whether a PE of this process is.
  [[nodiscard]] bool is_compiling() const { return running_ > 0; }

  /// Whether any PE is, or was less than a timeout ago.
  [[nodiscard]] bool suspends_timeouts() const {
    if (is_compiling()) return true;
    const Clock::time_point seen = last_seen_;
    return seen != Clock::time_point{} && !has_timed_out(seen, timeout_seconds_);
  }

 private:
  const double timeout_seconds_;
  std::atomic<int> running_ = 0;
  std::atomic<Clock::time_point> last_seen_{};
};

}  // namespace tilewire::sync
