#pragma once

#include <span>

#include "cpu/debug_state.h"
#include "cpu/monitors/monitor.h"

namespace tilewire::cpu {

/// Whether a launch of `code` under `debug_state` needs `run_grid_serially`.
bool needs_serial_schedule(const Code& code, DebugState& debug_state);

/// Runs the grid on this thread alone, with few blocks started at a time. `launch` has probes.
///
/// Under the checker that is one block, as on the smallest GPU. If no PE can go on, more are
/// started, and a wait that then ends has broken the progress rule. With a seed, one PE runs at a
/// time, and the seed chooses at every access which block of which PE goes on. Blocks that
/// `Site::contends` then start as they do without the checker.
void run_grid_serially(LaunchContext launch, std::span<const std::byte> preamble,
                       DebugState& debug_state, const sync::InterruptPoll& poll);

}  // namespace tilewire::cpu
