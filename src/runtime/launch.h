#pragma once

#include <optional>

#include "comm/world.h"
#include "driver/types.h"
#include "runtime/arguments.h"
#include "runtime/variant.h"

namespace tilewire::runtime {

/// Where a launch runs.
struct Place {
  Device device;
  comm::Pe pe;        // the launch's, if its memory is on `device`; otherwise no world
  comm::Pe launcher;  // the launch's, wherever its memory is

  static Place on(Device device, comm::Pe pe = comm::current_pe());

  /// For a GPU: the seed of its kernels' random delays, if they are to have any.
  [[nodiscard]] std::optional<std::uint64_t> delay_seed() const;

  /// What to compile for; nothing for the CPU.
  [[nodiscard]] std::optional<cuda::Target> target() const;
};

/// What `inspect` compiles for: the calling thread's world or, if that is on the CPU, its like on
/// GPUs.
cuda::Target target_in_world(const std::string& architecture);

struct LaunchOptions {
  driver::Stream stream = nullptr;
  bool programmatic_dependent_launch = false;
  sync::InterruptPoll poll;
};

/// Throws unless a grid can have that extent.
std::int32_t grid_extent(int axis, std::int64_t extent);

/// While the result is held, the peers of the calling thread's PE do not time out on it.
std::shared_ptr<void> note_compile();

/// Checks the arguments against what the kernel does with them, and runs it. On the CPU it returns
/// when the kernel has ended, and on a GPU when the kernel is on the stream.
void launch(const Variant& variant, const Place& place, Arguments& arguments, const ir::Grid& grid,
            const LaunchOptions& options);

/// Loads the kernel where it will run, and returns how many of its blocks can be resident there.
std::int64_t prepare(const Variant& variant, const Place& place);

}  // namespace tilewire::runtime
