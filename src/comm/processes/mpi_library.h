#pragma once

#include <string>
#include <string_view>

#include "driver/mpi.h"

namespace tilewire::comm {

/// Loads the MPI library that TILEWIRE_LIBMPI names. Or else the first that suits `launcher`, which
/// is as in `Launched`: beside `mpiexec`, under `program_prefix` if there is one, or on the library
/// path. Any suits a launcher that is not an MPI's own. This does not start MPI.
const driver::Mpi& find_mpi(std::string_view launcher, const std::string& program_prefix = "");

}  // namespace tilewire::comm
