#pragma once

#include "comm/team.h"

/// NVSHMEM's way to a PE that it has not mapped. One that lacks an atomic ends the process at the
/// first kernel that needs it.
namespace tilewire::comm {

/// Whether one of NVSHMEM's variables has this value, where it has a default too.
bool is_set_to(const char* variable, const char* value, bool by_default);

/// Collective, before NVSHMEM starts: names a transport with atomics if the user has named none,
/// and NVSHMEM's default would lack them on any PE.
void choose_network_transport(const Team& everyone, const std::string& call);

/// For a PE with an unmapped peer: throws where the transport is known not to serve.
void require_network_transport();

}  // namespace tilewire::comm
