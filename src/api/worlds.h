#pragma once

#include "comm/world.h"
#include "tilewire/world.h"

namespace tilewire::api {

/// Collective: as `comm::World::enter`.
World enter_world(const std::shared_ptr<comm::World>& world, int pe);

/// Throws unless the calling thread is the team's PE.
const comm::Team& own_team(const Team& team);

}  // namespace tilewire::api
