#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "ir/argument.h"
#include "sync/rendezvous.h"

namespace tilewire::comm {

class HostCollectives;
class World;
struct Allocation;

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

/// One PE's handle on a team. Kernels see its base.
struct Team : ir::Team {
  World* world = nullptr;
  const HostCollectives* collectives = nullptr;
  int pe = 0;  // in the world
  /// For tile collectives; null where the world needs none.
  std::shared_ptr<const Allocation> scratch_memory;

  [[nodiscard]] Members members() const { return {start, stride, size}; }
  [[nodiscard]] int rank() const { return members().rank_of(pe); }
  [[nodiscard]] sync::Rendezvous& rendezvous() const;

  /// As `HostCollectives::run`.
  // NOLINTNEXTLINE(modernize-use-nodiscard): many callers want only the agreement
  std::vector<std::string> run_collective(const std::string& call,
                                          const std::function<std::string()>& step = {}) const;
};

}  // namespace tilewire::comm
