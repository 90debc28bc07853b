#pragma once

#include <memory>
#include <string_view>

#include "trace/recorder.h"

namespace tilewire::trace {

/// Records its own lifetime as a wait on the first track of the calling PE, if `call` is a barrier.
class HostWait {
 public:
  /// Chooses the recorder for this thread's later waits. Only a launch on the CPU does, since a GPU
  /// PE's tracks are CTAs, and none of them waits with the host.
  static void record_in(const std::shared_ptr<Recorder>& recorder);

  HostWait(int pe, std::string_view call);
  HostWait(const HostWait&) = delete;
  ~HostWait();

 private:
  std::shared_ptr<Recorder> recorder_;
  Span span_;
};

}  // namespace tilewire::trace
