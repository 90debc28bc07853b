#pragma once

#include "cpu/monitors/monitor.h"
#include "trace/recorder.h"

namespace tilewire::cpu {

/// Records what each thread of a launch does. A block that waits gives up its thread, so the span
/// of a wait is only the time in which that thread had nothing else to run.
std::unique_ptr<Monitor> make_tracer(const trace::Recording& recording);

}  // namespace tilewire::cpu
