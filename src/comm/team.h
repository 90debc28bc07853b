#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "ir/argument.h"

namespace tilewire::comm {

class World;

/// Evenly spaced PEs, by their ranks in the world.
struct Members {
  int start = 0;
  int stride = 1;
  int size = 0;

  auto operator<=>(const Members&) const = default;
  [[nodiscard]] int operator[](int rank) const { return start + rank * stride; }
  /// -1 for a PE outside.
  [[nodiscard]] int rank_of(int pe) const;
  [[nodiscard]] bool contain(const Members& others) const;
  /// Such as "PEs 0, 2, 4".
  [[nodiscard]] std::string describe() const;
};

/// One PE's view of memory that each member of a team has.
struct Allocation : std::enable_shared_from_this<Allocation> {
  std::int64_t id = 0;  // the same on all members, and unique in the world
  Members members;
  std::size_t bytes = 0;
  std::byte* data = nullptr;
  /// All that must last while this PE can reach the copies: its own, and its mappings of the rest.
  std::vector<std::shared_ptr<const void>> holds;
  std::vector<std::int64_t> peer_offsets;  // by rank in the world
  ir::Symmetric symmetric;
};

/// One PE's handle on a team. Kernels see its base.
struct Team : ir::Team {
  World* world = nullptr;
  int pe = 0;  // in the world
  /// For tile collectives; null where the world needs none.
  std::shared_ptr<const Allocation> scratch_memory;

  [[nodiscard]] Members members() const { return {start, stride, size}; }
  [[nodiscard]] int rank() const { return members().rank_of(pe); }
};

}  // namespace tilewire::comm
