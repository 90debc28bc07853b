#include "cuda/analysis/producer_tiles.h"

#include <algorithm>

#include "cuda/analysis/effects.h"
#include "passes/dead_code.h"

namespace tilewire::cuda {

using namespace ir;

ProducerTiles::ProducerTiles(const Kernel& kernel) : origins_(kernel) {
  walk(*kernel.body, [&](const Op& op) {
    if (op.has(kWrites)) written_.push_back(op.operands[0]);
  });
}

bool ProducerTiles::can_repeat(const Value* tile) const {
  const Op* op = tile->op;
  if (op == nullptr) return false;
  if (op->code != OpCode::load && op->code != OpCode::gather) {
    return op->has(kElementwise) || moves_elements(*op) || op->code == OpCode::reshape ||
           (op->has(kPure) && op->operands.empty());
  }
  return !passes::has_side_effect(*op) && !op->attrs.flag(Attr::network) &&
         std::ranges::none_of(written_, [&](const Value* array) {
           return origins_.may_overlap(array, op->operands[0]);
         });
}

}  // namespace tilewire::cuda
