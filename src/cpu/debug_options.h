#pragma once

#include <cstdint>
#include <optional>

namespace tilewire::cpu {

/// How a program's launches are to be put to the test.
struct DebugOptions {
  bool check = false;
  /// Chooses the order of blocks and PEs, and when puts land.
  std::optional<std::uint64_t> seed;

  explicit operator bool() const { return check || seed; }
};

}  // namespace tilewire::cpu
