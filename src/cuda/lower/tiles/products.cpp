#include "cuda/analysis/effects.h"
#include "cuda/analysis/product_layouts.h"
#include "cuda/analysis/shared_layouts.h"
#include "cuda/lower/passes.h"
#include "passes/dead_code.h"
#include "passes/flow.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

/// Writes an operand that is in registers to a buffer of its own.
Value* spill_to_shared(Op& product, std::size_t side, const Plan& plan) {
  Value* tile = product.operands[side];
  const std::size_t last = tile->type.shape.size() - 1;
  // Tiles are mostly contiguous along their last axis, but only 16-bit fragments can be transposed.
  const bool keeps_rows = side == 0 || product.code == OpCode::scalar_mma ||
                          (byte_width(tile->type.dtype) == 2 && tile->type.shape[last] >= 16);
  const Boxes boxes(tile->type, keeps_rows ? last : last - 1);
  // A tile from outside a loop is written once, unless shared memory is short.
  const bool hoists = plan.overlap && tile->op != nullptr && tile->op->parent != product.parent;
  Cursor at = hoists ? Cursor::after(*tile->op) : Cursor::before(product);
  Value* buffer = at.value(OpCode::shared_alloc, {},
                           Type::shared(tile->type.dtype, tile->type.shape, boxes.offsets),
                           {{Attr::bytes, tile_bytes(tile->type)}});
  at.add(OpCode::shared_store, {buffer, tile});
  if (unit_of(product.code)->asynchronous) at.add(OpCode::fence_async);
  return buffer;
}

/// Whether each run of `product` gets a newly computed left operand. If one in registers has to
/// last from one iteration to the next, ptxas 13.0 may give those registers to another WGMMA.
bool has_fresh_left_operand(const Op& product) {
  const Value* tile = product.operands[0];
  while (tile->op != nullptr &&
         (tile->op->code == OpCode::reshape || tile->op->code == OpCode::permute))
    tile = tile->op->operands[0];
  const Op* loop = passes::loop_around(product);
  // Outside the user's loops there is still that of a persistent worker.
  if (loop == nullptr) return passes::varies_by_block(tile);
  return tile->op != nullptr && !tile->op->has(kControl) && passes::varies_in(tile, *loop);
}

void explain_unit(const Op& product, const Plan& plan, Remarks& remarks) {
  const DType dtype = product.operands[0]->type.dtype;
  if (product.code == OpCode::scalar_mma) {
    remarks.add(product,
                dtype == DType::float32 || dtype == DType::float64
                    ? "this product does not use the tensor cores, which would round its operands"
                    : "this product does not use the tensor cores: they take M from 16, N from 8 "
                      "and K from 32 bytes, and at most 256 accumulators a thread");
  } else if (product.code != plan.target.chip().units[0].op) {
    remarks.add(product, "this product uses mma.sync, not WGMMA: it has fewer than 64 rows");
  }
}

}  // namespace

void choose_units(Kernel& kernel, const Plan& plan, Remarks& remarks) {
  walk(*kernel.body, [&](Op& product) {
    if (product.code != OpCode::mma) return;
    product.code = unit_for(product, plan);
    product.attrs = {};
    explain_unit(product, plan, remarks);
  });
}

void place_operands(Kernel& kernel, const Plan& plan) {
  for (Op* product : all_ops(*kernel.body)) {
    if (!is_product(*product)) continue;
    const bool takes_registers = unit_of(product->code)->a == MatrixUnit::Storage::either;
    for (const std::size_t side : {0, 1}) {
      const Type& type = product->operands[side]->type;
      // A 16-bit accumulator of an earlier product already has the left operand's layout.
      const bool stays = takes_registers && side == 0 && byte_width(type.dtype) == 2 &&
                         type.size() / plan.threads <= 128 && has_fresh_left_operand(*product);
      if (type.is_tile() && !stays) product->operands[side] = spill_to_shared(*product, side, plan);
    }
  }
  passes::remove_dead_code(*kernel.body);
}

}  // namespace tilewire::cuda
