#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "cpu/debug_options.h"

namespace tilewire::runtime {

/// What the environment says about compiling; docs/launch.md lists the variables.
struct Settings {
  std::filesystem::path cache_folder;  // empty turns the disk cache off
  std::uintmax_t cache_bytes = std::uintmax_t{1} << 31;
  std::filesystem::path temporary_folder;
  std::optional<double> timeout_seconds;
  bool log_ir = false;
  bool log_lowered_ir = false;
  bool log_passes = false;
  bool verify_passes = false;
  bool crash_dump = false;

  /// Throws for a value that makes no sense.
  static Settings from_environment();
};

/// Whether TILEWIRE_PORTABLE asks for the path that every GPU has.
bool portable_requested();

/// Whether PEs that share a GPU are to get the code that separate GPUs would.
bool system_scope_requested();

/// What TILEWIRE_CHECK and TILEWIRE_SEED ask for. Every launch asks, so they are read only once.
const cpu::DebugOptions& debug_options_requested();

/// Whether worlds are to make no multicast objects, even where the driver offers them.
bool multicast_forbidden();

/// Whether GPU PEs that are processes are to reach each other through NVSHMEM alone.
bool unmapped_peers_requested();

/// How much of NVSHMEM's heap is set aside for the arrays of teams, which cannot make it grow.
std::size_t team_heap_bytes();

/// How long a kernel may wait among the PEs of an NVSHMEM job that the program has started.
double nvshmem_timeout_seconds();

}  // namespace tilewire::runtime
