#pragma once

#include <cstdint>

#include "sync/wait.h"

namespace tilewire::cpu {

/// What a checked or seeded launch that sleeps could do if no other PE can go on. The greatest goes
/// first.
enum class WakeReason : std::uint8_t {
  none,
  spin,          // run a loop that polls in vain, towards its deadline
  start_blocks,  // more than the progress rule promises room for
  report,        // an error that another PE might have explained better
  grace,         // give a loop that polls the time to end by itself
  runnable,      // it has only yielded to the other PEs
};

inline sync::WakePriority priority_of(WakeReason reason, std::uint64_t tiebreak = 0) {
  return {static_cast<std::uint8_t>(reason), tiebreak};
}

}  // namespace tilewire::cpu
