#include <algorithm>

#include "cuda/analysis/effects.h"
#include "cuda/analysis/operand_axes.h"
#include "cuda/analysis/product_layouts.h"
#include "cuda/analysis/shared_layouts.h"
#include "cuda/lower/passes.h"
#include "passes/dead_code.h"
#include "passes/flow.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

/// Four to six stages of these fit beside what the loop keeps.
constexpr int kStageBytes = 32 * 1024;
constexpr int kStageBytesOfTwo = 48 * 1024;

Axis depth_axis(const Op& product, std::size_t side) {
  return static_cast<Axis>(product.operands[side]->type.shape.size() - 1 - side);
}

/// Whether an operand's load serves this product alone, and can be made right before it.
bool can_sink(Op& product, std::size_t side, passes::Uses& uses) {
  const auto loaded = loaded_along(product.operands[side], depth_axis(product, side));
  if (!loaded || loaded->load->parent != product.parent) return false;
  for (const Value* tile = product.operands[side]; tile->type.is_tile();
       tile = tile->op->operands[0]) {
    if (uses[tile].size() != 1) return false;
  }
  return std::all_of(loaded->load->position, product.position,
                     [](const auto& op) { return loads_may_pass(*op); });
}

void slice(Op& product, passes::Uses& uses) {
  std::vector<std::size_t> sides;
  int bytes = 0;
  for (const std::size_t side : {0, 1}) {
    if (!can_sink(product, side, uses)) continue;
    sides.push_back(side);
    bytes += tile_bytes(product.operands[side]->type);
  }
  if (sides.empty()) return;
  const std::int64_t most_parts = product.operands[0]->type.shape.back() / step_depth(product);
  int parts = 1;
  while (bytes / parts > (sides.size() == 2 ? kStageBytesOfTwo : kStageBytes) && parts < most_parts)
    parts *= 2;

  Cursor at = Cursor::before(product);
  Value* sum = product.operands[2];
  for (int part = 0; part < parts; ++part) {
    Values operands{product.operands[0], product.operands[1], sum};
    for (const std::size_t side : sides)
      operands[side] = load_part(at, operands[side], depth_axis(product, side), parts, part);
    sum = at.value(product.code, operands, sum->type, {{Attr::part, sides.size() == 1 ? part : 0}});
  }
  swap_results(product, 0, *sum->op, 0);
  product.erase();
}

}  // namespace

void slice_operands(Kernel& kernel) {
  passes::Uses uses = passes::find_uses(*kernel.body);
  for (Op* op : all_ops(*kernel.body)) {
    if (is_product(*op) && unit_of(op->code)->tensor_cores) slice(*op, uses);
  }
  passes::remove_dead_code(*kernel.body);
}

}  // namespace tilewire::cuda
