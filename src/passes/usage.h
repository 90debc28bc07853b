#pragma once

#include <vector>

#include "ir/ir.h"

namespace tilewire::passes {

/// How a kernel uses one parameter, through any view, branch or loop.
struct ParameterUsage {
  bool read = false;
  bool written = false;
  bool as_raw_memory = false;
  /// The first operation that needs the argument to be symmetric; null if none does.
  const ir::Op* needs_symmetric = nullptr;
  bool counts_epoch = false;
};

/// What a launch must check and provide. It points into the kernel.
struct Usage {
  std::vector<ParameterUsage> parameters;
  /// The first operation that only makes sense on a PE; null if there is none.
  const ir::Op* needs_world = nullptr;
  /// A block may wait for another PE: it holds a `wait` or a collective, or polls memory in a loop.
  bool can_wait = false;
  bool has_collectives = false;
};

Usage analyse_usage(const ir::Kernel& kernel);

/// Whether `op` is a `loop` that tests a flag or reads memory atomically, and so may be waiting for
/// another block.
bool polls_memory(const ir::Op& op);

}  // namespace tilewire::passes
