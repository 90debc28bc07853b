#include "cpu/monitors/monitored_launch.h"

#include <algorithm>

#include "cpu/checker/checker.h"
#include "cpu/debug_state.h"
#include "cpu/monitors/delayed_puts.h"
#include "cpu/monitors/tracer.h"
#include "cpu/monitors/traffic.h"
#include "cpu/schedule/scheduler.h"
#include "cpu/schedule/serial_scheduler.h"
#include "cpu/world_state.h"

namespace tilewire::cpu {
namespace {

Traffic* traffic_of(const LaunchContext& launch) {
  return launch.world != nullptr ? launch.world->traffic[launch.pe].get() : nullptr;
}

}  // namespace

bool is_monitored(const LaunchContext& launch, const LaunchOptions& options) {
  if (options.recording != nullptr) return true;
  if (launch.world == nullptr) return static_cast<bool>(options.debug);
  return launch.world->debug_state != nullptr || traffic_of(launch) != nullptr;
}

void run_monitored(LaunchContext launch, const std::shared_ptr<const Code>& probed,
                   std::span<const ir::Argument> arguments, std::span<const std::byte> preamble,
                   const LaunchOptions& options) try {
  launch.code = probed.get();
  std::optional<DebugState> own;
  DebugState* debug_state = nullptr;
  if (launch.world != nullptr) {
    debug_state = launch.world->debug_state.get();
  } else if (options.debug) {
    debug_state = &own.emplace(1, options.debug);
  }

  std::vector<std::unique_ptr<Monitor>> owned;
  if (options.recording != nullptr) owned.push_back(make_tracer(*options.recording));
  if (debug_state != nullptr && debug_state->checker() != nullptr) {
    owned.push_back(debug_state->checker()->follow(launch, probed, arguments));
  }
  if (Traffic* traffic = traffic_of(launch)) {
    owned.push_back(make_traffic_counter(*traffic, launch.world->rendezvous.n_pes()));
  }
  if (debug_state != nullptr && debug_state->random(launch.pe) != nullptr) {
    // The checker takes a flag's history from what each atomic does to memory at once.
    owned.push_back(
        make_delayed_puts(*debug_state->random(launch.pe), debug_state->checker() == nullptr));
  }
  std::vector<Monitor*> monitors(owned.size());
  std::ranges::transform(owned, monitors.begin(), &std::unique_ptr<Monitor>::get);
  launch.monitors = monitors;

  if (debug_state != nullptr && needs_serial_schedule(*probed, *debug_state)) {
    run_grid_serially(launch, preamble, *debug_state, options.poll);
  } else {
    run_grid(launch, preamble, options.poll);
  }
  // Innermost first, so that the late puts have landed when the checker lets other PEs run.
  std::for_each(monitors.rbegin(), monitors.rend(), std::mem_fn(&Monitor::finish));
} catch (...) {
  if (launch.world != nullptr) launch.world->rendezvous.fail(launch.pe, std::current_exception());
  throw;
}

}  // namespace tilewire::cpu
