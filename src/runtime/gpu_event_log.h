#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "cuda/compile.h"
#include "driver/gpu.h"
#include "tilewire/device/abi.h"
#include "trace/recorder.h"

namespace tilewire::runtime {

/// The memory in which all the kernels on one GPU record their events. Thread-safe.
class GpuEventLog {
 public:
  explicit GpuEventLog(driver::Gpu& gpu);

  /// What a launch of `program` by PE `pe` needs to record its events. `graph` may be null.
  device::Observation admit(trace::Recording recording,
                            std::shared_ptr<const cuda::Program> program, int pe,
                            driver::Graph graph);

  /// Waits for the GPU, and turns its events into spans.
  void collect(trace::Recorder& recorder);

 private:
  struct Launch {
    trace::Recording recording;
    std::shared_ptr<const cuda::Program> program;
    int pe;
  };

  [[nodiscard]] device::Observation memory() const;

  driver::Gpu& gpu_;
  driver::Block memory_;
  std::mutex mutex_;
  std::map<std::uint32_t, Launch> launches_;
};

}  // namespace tilewire::runtime
