#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <optional>

#include "cpu/program.h"
#include "cuda/compile.h"
#include "driver/types.h"
#include "passes/usage.h"
#include "runtime/settings.h"

namespace tilewire::runtime {

struct LoadedFunction;

/// A kernel compiled for one key of arguments and one target. Any number of threads may launch it.
struct Variant {
  /// Simplifies a front end's kernel and compiles it: for `target`, or without one for the CPU.
  Variant(ir::Kernel source, const std::optional<cuda::Target>& target, const Settings& settings,
          const std::function<void()>& poll = {});
  /// `program` was compiled from the same kernel earlier.
  Variant(ir::Kernel source, std::shared_ptr<const cuda::Program> program);

  ir::Kernel kernel;
  passes::Usage usage;
  std::optional<cpu::Program> cpu_program;
  std::shared_ptr<const cuda::Program> gpu_program;
  /// Names it in the failures that kernels record.
  std::uint32_t id;
  /// For each GPU that it has been loaded on, its code there.
  mutable std::array<std::atomic<const LoadedFunction*>, driver::kMaxGpus> loaded{};
};

}  // namespace tilewire::runtime
