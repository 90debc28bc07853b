#include <algorithm>
#include <numeric>

#include "cuda/analysis/effects.h"
#include "cuda/analysis/operand_axes.h"
#include "cuda/analysis/product_layouts.h"
#include "cuda/lower/passes.h"
#include "passes/alignment.h"
#include "passes/dead_code.h"
#include "passes/flow.h"

// WGMMA takes M from 64 but N from 8, and only its left operand can come through registers.
namespace tilewire::cuda {
namespace {

using namespace ir;

std::vector<std::int64_t> last_two_swapped(std::size_t rank) {
  std::vector<std::int64_t> axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  std::swap(axes[rank - 2], axes[rank - 1]);
  return axes;
}

Type transposed(Type type) {
  std::swap(type.shape[type.shape.size() - 2], type.shape.back());
  return type;
}

Value* transpose(Cursor& at, Value* tile) {
  const Type type = transposed(tile->type);
  const auto axes = last_two_swapped(type.shape.size());
  const Op* op = tile->op;
  if (op != nullptr && op->code == OpCode::constant) return at.value(op->code, {}, type, op->attrs);
  if (op != nullptr && op->code == OpCode::permute && op->attrs.integers(Attr::axes) == axes)
    return op->operands[0];
  return at.value(OpCode::permute, {tile}, type, {{Attr::axes, AttrValue(axes)}});
}

/// Whether an operand is loaded from an array that is contiguous along K; none if it is not loaded.
std::optional<bool> is_k_major(const Op& product, std::size_t side,
                               const passes::Alignment& alignment) {
  const Value* tile = product.operands[side];
  const auto loaded = loaded_along(tile, static_cast<Axis>(tile->type.shape.size() - 1 - side));
  if (!loaded) return std::nullopt;
  return alignment.contiguous_axis(*loaded->load) == static_cast<std::size_t>(loaded->axis);
}

bool gains(const Op& product, const Plan& plan, const passes::Alignment& alignment) {
  const Type& acc = product.operands[2]->type;
  const MatrixUnit& as_given = unit_for(product.operands[0]->type, acc, plan);
  const MatrixUnit& swapped =
      unit_for(transposed(product.operands[1]->type), transposed(acc), plan);
  // The target's table has the fastest unit first.
  if (&swapped != &as_given) return &swapped < &as_given;
  // Only 16-bit operands can be read in place with K as their slow axis.
  const DType dtype = product.operands[0]->type.dtype;
  const bool splits_by_rows = acc.shape.back() * kWarpgroup >= std::int64_t{64} * plan.threads;
  return as_given.a == MatrixUnit::Storage::either && is_float(dtype) && byte_width(dtype) != 2 &&
         splits_by_rows && passes::loop_around(product) != nullptr &&
         is_k_major(product, 0, alignment) == true && is_k_major(product, 1, alignment) == false;
}

/// Makes a loop carry the transposed sum, so that nothing lies between one product and the next.
void carry_transposed(Op& loop, std::size_t i) {
  Value* argument = loop.region().argument(i + 1);
  Cursor before = Cursor::before(loop);
  loop.operands[i + 3] = transpose(before, loop.operands[i + 3]);
  walk(loop.region(), [&](Op& op) {
    if (!op.has(kTerminator) || target_of(op) != &loop) return;
    Cursor at = Cursor::before(op);
    op.operands[i] = transpose(at, op.operands[i]);
  });
  for (Value* variable : {argument, loop.result(i)}) {
    variable->type = transposed(variable->type);
    Cursor at = Cursor::after_definition(*variable, loop.location);
    Value* as_written = transpose(at, variable);
    replace_uses(*passes::home_of(variable), {{variable, as_written}});
    as_written->op->operands[0] = variable;
  }
}

bool is_transpose(const Value* tile) {
  return tile->op != nullptr && tile->op->code == OpCode::permute &&
         tile->op->attrs.integers(Attr::axes) == last_two_swapped(tile->type.shape.size());
}

}  // namespace

void transpose_products(Kernel& kernel, const Plan& plan) {
  const passes::Alignment alignment(kernel);
  std::vector<Op*> products = all_ops(*kernel.body);
  std::erase_if(products, [&](const Op* op) {
    return op->code != OpCode::mma || !gains(*op, plan, alignment);
  });
  if (products.empty()) return;
  for (Op* product : products) {
    Cursor at = Cursor::before(*product);
    const Values operands{transpose(at, product->operands[1]), transpose(at, product->operands[0]),
                          transpose(at, product->operands[2])};
    Value* sum = at.value(OpCode::mma, operands, operands[2]->type, product->attrs);
    swap_results(*product, 0, *transpose(at, sum)->op, 0);
    product->erase();
  }
  const std::vector<Op*> ops = all_ops(*kernel.body);
  for (auto at = ops.rbegin(); at != ops.rend(); ++at) {
    Op& loop = **at;
    for (std::size_t i = 0; loop.code == OpCode::for_ && i < loop.results.size(); ++i) {
      if (is_transpose(loop.region().terminator().operands[i])) carry_transposed(loop, i);
    }
  }
  ValueMap twice;
  walk(*kernel.body, [&](const Op& op) {
    if (op.code == OpCode::permute && is_transpose(op.result()) && is_transpose(op.operands[0]))
      twice[op.result()] = op.operands[0]->op->operands[0];
  });
  replace_uses(*kernel.body, twice);
  passes::remove_dead_code(*kernel.body);
}

}  // namespace tilewire::cuda
