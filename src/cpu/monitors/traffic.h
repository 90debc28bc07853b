#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace tilewire::cpu {

class Monitor;

/// The bytes that one PE's launches have moved between it and each other PE.
struct Traffic {
  /// Writes and atomics, and what its tile collectives must deliver to that PE.
  std::vector<std::int64_t> sent;
  std::vector<std::int64_t> fetched;
  std::vector<std::int64_t> signalled;
};

std::unique_ptr<Monitor> make_traffic_counter(Traffic& traffic, int n_pes);

}  // namespace tilewire::cpu
