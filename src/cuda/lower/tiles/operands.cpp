#include <map>
#include <tuple>

#include "cuda/analysis/effects.h"
#include "cuda/analysis/element_bits.h"
#include "cuda/analysis/product_layouts.h"
#include "cuda/analysis/shared_layouts.h"
#include "cuda/lower/passes.h"
#include "passes/dead_code.h"
#include "passes/flow.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

/// The buffers that hold tiles from registers, for each side and region of a product.
using Buffers = std::map<std::tuple<Value*, std::size_t, OpCode, Region*>, Value*>;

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
  // Outside the user's loops there is still that of a persistent CTA.
  if (loop == nullptr) return passes::varies_by_block(tile);
  return tile->op != nullptr && !tile->op->has(kControl) && passes::varies_in(tile, *loop);
}

bool is_staged(const Value* tile) {
  const Op* op = tile->op;
  if (op == nullptr || op->code == OpCode::shared_load) return op != nullptr;
  return (relabels(*op) || op->code == OpCode::convert) && is_staged(op->operands[0]);
}

/// Whether a left operand can be had in its unit's fragments, with no exchange between threads.
bool suits_fragments(const Op& product, const Plan& plan) {
  const Value* tile = product.operands[0];
  // Warpgroups that share rows would each need all of it.
  const std::int64_t rows = tile->type.size() / tile->type.shape.back();
  if (rows * kWarpgroup < std::int64_t{64} * plan.threads || !is_float(tile->type.dtype) ||
      tile_bytes(tile->type) / plan.threads > 256) {
    return false;
  }
  // A tile from a pipeline's stage can be read in any layout.
  for (; tile->op != nullptr && (relabels(*tile->op) || tile->op->code == OpCode::convert);
       tile = tile->op->operands[0]) {
    const bool transposes = relabels(*tile->op) && source_map(*tile->op)[0] != 1;
    if (transposes && !is_staged(tile)) return false;
  }
  // Only a 16-bit accumulator of an earlier product has the layout already.
  return byte_width(product.operands[0]->type.dtype) == 2 || is_staged(tile);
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
    product.code = unit_for(product.operands[0]->type, product.operands[2]->type, plan).op;
    product.attrs = {};
    explain_unit(product, plan, remarks);
  });
}

void place_operands(Kernel& kernel, const Plan& plan) {
  Buffers buffers;
  for (Op* product : all_ops(*kernel.body)) {
    if (!is_product(*product)) continue;
    const bool takes_registers = unit_of(product->code)->a == MatrixUnit::Storage::either;
    for (const std::size_t side : {0, 1}) {
      Value*& operand = product->operands[side];
      if (!operand->type.is_tile() ||
          (side == 0 && takes_registers && suits_fragments(*product, plan) &&
           has_fresh_left_operand(*product))) {
        continue;
      }
      // A plainer plan keeps no buffer from one product to the next.
      if (!plan.overlap) buffers.clear();
      Value*& buffer = buffers[{operand, side, product->code, product->parent}];
      if (buffer == nullptr) buffer = spill_to_shared(*product, side, plan);
      operand = buffer;
    }
  }
  passes::remove_dead_code(*kernel.body);
}

}  // namespace tilewire::cuda
