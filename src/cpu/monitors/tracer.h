#pragma once

#include "cpu/monitors/monitor.h"
#include "trace/recorder.h"

namespace tilewire::cpu {

/// Records what each thread of a launch does. A block that waits gives up its thread, so the span
/// of a wait is only the time in which that thread had nothing else to run.
std::unique_ptr<Monitor> make_tracer(const trace::Recording& recording);

/// Records its own lifetime as a wait of the calling PE's first worker, if `call` is a barrier.
class HostWait {
 public:
  HostWait(int pe, std::string_view call);
  HostWait(const HostWait&) = delete;
  ~HostWait();

 private:
  std::shared_ptr<trace::Recorder> recorder_;
  trace::Span span_;
};

}  // namespace tilewire::cpu
