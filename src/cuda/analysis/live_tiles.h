#pragma once

#include <cstdint>

#include "ir/ir.h"

namespace tilewire::cuda {

/// The point of a kernel at which its tiles take the most registers.
struct Peak {
  std::int64_t bytes = 0;
  ir::Value* largest = nullptr;  // of the tiles that are live there
};

/// An estimate from before layouts are chosen. It leaves out the factors of products, which lie in
/// shared memory, and index arithmetic, which is recomputed where it is used.
Peak peak_of_live_tiles(const ir::Kernel& kernel);

}  // namespace tilewire::cuda
