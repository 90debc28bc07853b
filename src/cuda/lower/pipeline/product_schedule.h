#pragma once

#include <unordered_set>
#include <vector>

#include "cuda/plan.h"
#include "ir/ir.h"

/// The parts of `schedule_products`, which orders asynchronous products and then places their
/// waits.
namespace tilewire::cuda {

/// The `channel` whose stage a product's operand lies in; null for any other operand.
ir::Value* channel_of(const ir::Value* operand);

inline bool reads_channel(const ir::Op& product, const ir::Value* channel) {
  return channel_of(product.operands[0]) == channel || channel_of(product.operands[1]) == channel;
}

/// Whether an operand lies in scratch that `region` itself allocates.
inline bool is_scratch_of(const ir::Value* operand, const ir::Region& region) {
  return operand->op != nullptr && operand->op->code == ir::OpCode::shared_alloc &&
         operand->op->parent == &region;
}

/// A loop's body in two stages of a software pipeline. The second runs one iteration late:
///
///     first(0)
///     for j in 1..n:  first(j) up to `anchor` | second(j - 1) | rest of first(j)
///     second(n - 1)
struct Skew {
  const ir::Op* anchor = nullptr;
  std::unordered_set<const ir::Op*> second;
  std::vector<std::size_t> sums;  // the loop's variables that only the second stage touches
  /// Unless it is null, the warpgroups ping-pong from this product to the end of the second stage.
  const ir::Op* ping_pong_from = nullptr;

  /// What the second stage reads of the first, and so crosses the back edge.
  [[nodiscard]] ir::Values crossing() const;
};

/// The loop must count upward, and have no `break` or `continue` but the one that ends it.
void skew_loop(ir::Op& loop, const Skew& skew);

/// Awaits each product where something first needs it, and frees its stages there.
void place_product_waits(ir::Kernel& kernel, const Plan& plan, Remarks& remarks);

}  // namespace tilewire::cuda
