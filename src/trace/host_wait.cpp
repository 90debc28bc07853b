#include "trace/host_wait.h"

namespace tilewire::trace {
namespace {

thread_local std::weak_ptr<Recorder> threads_recorder;

}  // namespace

void HostWait::record_in(const std::shared_ptr<Recorder>& recorder) { threads_recorder = recorder; }

HostWait::HostWait(int pe, std::string_view call) {
  // Such as "team.barrier() in the team of PEs 0 and 1". The other collectives set a program up.
  call = call.substr(0, call.find(' '));
  if (!call.ends_with("barrier()")) return;
  recorder_ = threads_recorder.lock();
  if (!recorder_) return;
  span_.source = recorder_->number_of({Activity::wait, "", std::string(call)});
  span_.pe = pe;
  span_.launch = span_.block = -1;
  span_.begin = span_.since = now();
}

HostWait::~HostWait() {
  if (!recorder_) return;
  span_.end = now();
  recorder_->add({span_});
}

}  // namespace tilewire::trace
