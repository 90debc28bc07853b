#pragma once

#include <functional>
#include <map>

#include "driver/gpu.h"
#include "sync/wait.h"

namespace tilewire::comm {

/// Orders one PE's launches across its main stream and any side streams that it launches on. For
/// one thread at a time, with the GPU's context current.
class StreamOrder {
 public:
  explicit StreamOrder(driver::Stream main = nullptr) : main_(main) {}

  [[nodiscard]] driver::Stream main() const { return main_; }

  /// Runs `launch`, which puts a kernel on `stream`. One that `is_serialized` follows the last that
  /// was, whatever their streams.
  void enqueue(driver::Stream stream, bool is_serialized, const std::function<void()>& launch);

  /// Makes the main stream wait for the launches on the side streams.
  void join();

  /// Returns once the main stream is idle, and meanwhile calls `poll`, which may throw. The
  /// driver's own wait would sit out Ctrl-C.
  void poll_until_idle(const sync::InterruptPoll& poll) const;

 private:
  driver::Stream main_;
  /// For each side stream that has been used since the last `join`, its latest launch.
  std::map<driver::Stream, driver::OwnedEvent> side_streams_;
  /// The latest serialized launch, if that was on a side stream.
  driver::OwnedEvent last_serialized_;
};

}  // namespace tilewire::comm
