#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "cpu/debug_options.h"
#include "ir/argument.h"
#include "ir/ir.h"
#include "sync/wait.h"

namespace tilewire::trace {
struct Recording;
}

namespace tilewire::cpu {

struct Code;
struct WorldState;

struct LaunchOptions {
  /// The world of the calling thread and its PE in it; null outside a world.
  WorldState* world = nullptr;
  int pe = 0;
  sync::InterruptPoll poll;
  /// For a launch outside a world. A world has its own.
  DebugOptions debug;
  const trace::Recording* recording = nullptr;
};

/// A kernel made ready for the CPU. It never changes, so any number of threads may launch it.
class Program {
 public:
  /// Takes a kernel that has been through `passes::simplify`, and keeps no reference to it.
  explicit Program(const ir::Kernel& kernel);

  /// Runs every block, and returns when all have ended. There is one argument for each parameter,
  /// of the parameter's type. Throws the first error of any block; in a world that also marks the
  /// world dead, and a launch in a dead world throws what `throw_if_dead` does.
  void launch(std::span<const ir::Argument> arguments, ir::Grid grid,
              const LaunchOptions& options = {}) const;

  /// How many blocks can have started and not ended. It bounds the grid of a cooperative kernel.
  [[nodiscard]] std::int64_t resident_blocks() const;

 private:
  struct Probed;

  std::shared_ptr<const Code> code_;
  std::shared_ptr<Probed> probed_;
};

}  // namespace tilewire::cpu
