#pragma once

#include "cpu/monitors/monitor.h"
#include "cpu/program.h"

namespace tilewire::cpu {

/// Whether the launch is checked, seeded, traced or counted.
bool is_monitored(const LaunchContext& launch, const LaunchOptions& options);

/// As `run_grid`, under the monitors and the scheduler that those call for. `probed` is the
/// launch's code, with probes.
void run_monitored(LaunchContext launch, const std::shared_ptr<const Code>& probed,
                   std::span<const ir::Argument> arguments, std::span<const std::byte> preamble,
                   const LaunchOptions& options);

}  // namespace tilewire::cpu
