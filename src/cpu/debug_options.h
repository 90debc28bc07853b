#pragma once

#include <cstdint>
#include <optional>

namespace tilewire::cpu {

/// Whether a program's launches run under the race checker, or in a random schedule.
struct DebugOptions {
  bool check = false;
  /// Chooses the order of blocks and PEs, and when puts land.
  std::optional<std::uint64_t> seed;

  explicit operator bool() const { return check || seed; }
};

}  // namespace tilewire::cpu
