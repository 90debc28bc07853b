#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "runtime/gpu_event_log.h"
#include "runtime/launch.h"
#include "trace/recorder.h"

namespace tilewire::runtime {

/// Records every launch of the process, on either back end, from `start` to `stop`. Thread-safe.
class Timeline {
 public:
  /// Throws if one is being recorded already.
  static void start();
  /// Waits for the GPUs that it has recorded.
  static trace::Recorder::Contents stop();
  /// Null if none is being recorded, and then next to free.
  static std::shared_ptr<Timeline> current();

  /// Numbers a launch, and notes the symmetric memory that it is given.
  trace::Recording begin_launch(const Place& place, Arguments& arguments);
  GpuEventLog& log_of(int gpu);

 private:
  const std::shared_ptr<trace::Recorder> recorder_ = std::make_shared<trace::Recorder>();
  std::mutex mutex_;
  std::map<int, GpuEventLog> logs_;
};

}  // namespace tilewire::runtime
