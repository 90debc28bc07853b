#pragma once

#include "ir/argument.h"

namespace tilewire::sync {

/// From a rank in `team` to a PE of the world, and from a member's PE to its rank.
inline int member_of(const ir::Team& team, int rank) { return team.start + rank * team.stride; }
inline int rank_of(const ir::Team& team, int pe) { return (pe - team.start) / team.stride; }

}  // namespace tilewire::sync
