#pragma once

#include <memory>
#include <vector>

#include "comm/team.h"

namespace tilewire::comm {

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

}  // namespace tilewire::comm
