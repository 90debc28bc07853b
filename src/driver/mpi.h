#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "driver/library.h"

namespace tilewire::driver {

[[noreturn]] void throw_mpi_error(const char* function, int result);

/// An MPI library of either binary interface: Open MPI's, or MPICH's, which Intel MPI, MVAPICH and
/// Cray MPI share.
struct Mpi {
  /// A pointer in Open MPI and an `int` in MPICH. On a little-endian 64-bit machine an argument of
  /// either kind takes one word, so one table serves both, if a result starts as zero.
  using Handle = std::uintptr_t;
  /// Larger than either library's.
  using Status = std::array<int, 8>;

  static constexpr int kThreadSerialized = 2;
  static constexpr int kThreadMultiple = 3;

#define TILEWIRE_FUNCTION(member, symbol, parameters) \
  Entry<int parameters, throw_mpi_error> member{#symbol};
#include "driver/libmpi.def"
#undef TILEWIRE_FUNCTION

  Handle comm_world;
  Handle byte;
  Handle info_null;
  Handle errors_return;
  int any_source;
  int mode_nocheck;
  int win_model;
  int win_unified;
  int source_in_status;

  std::string name;  // such as "Open MPI v4.1.4"
  std::string path;
};

/// Loads the library at `path`, or the one that it depends on, for the life of the process. This
/// does not start MPI.
const Mpi& load_mpi(const std::string& path);

}  // namespace tilewire::driver
