#pragma once

#include <functional>
#include <memory>
#include <string>

#include "comm/heap/symmetric_heap.h"
#include "comm/team.h"

namespace tilewire::comm {

/// Makes one PE's teams, each with its id and its scratch. For one thread at a time.
class TeamFactory {
 public:
  /// How much zeroed symmetric memory the tile collectives of a team need.
  using ScratchBytes = std::function<std::size_t(const Team&)>;

  TeamFactory(SymmetricHeap& heap, ScratchBytes scratch_bytes)
      : heap_(heap), scratch_bytes_(std::move(scratch_bytes)) {}

  /// Collective among its members: `team`, with its scratch.
  std::shared_ptr<const Team> complete(Team team, const std::string& call);

  /// Collective, as `MPI_Comm_split`: members that give the same `colour` form a team, and must be
  /// evenly spaced. One that gives an empty colour gets null.
  std::shared_ptr<const Team> split(const Team& parent, const std::string& call,
                                    const std::string& colour);

 private:
  SymmetricHeap& heap_;
  ScratchBytes scratch_bytes_;
  std::int32_t splits_ = 0;
};

}  // namespace tilewire::comm
