#pragma once

#include <vector>

#include "ir/ir.h"
#include "passes/origins.h"

namespace tilewire::cuda {

/// Says which tiles a producer can compute for itself, such as the indices of a gather. Any other
/// must be sent to it.
class ProducerTiles {
 public:
  explicit ProducerTiles(const ir::Kernel& kernel);

  /// Whether it can repeat the operation that gives `tile`, once it has the operands.
  [[nodiscard]] bool can_repeat(const ir::Value* tile) const;

 private:
  passes::Origins origins_;
  std::vector<const ir::Value*> written_;
};

}  // namespace tilewire::cuda
