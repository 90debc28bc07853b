#include "passes/copies.h"

#include <algorithm>

#include "cuda/analysis/shared_layouts.h"
#include "cuda/lower/passes.h"
#include "passes/origins.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

/// Below these, waiting for TMA takes longer than the threads' own loads and stores.
constexpr int kLeastBytes = 4096;
constexpr int kLeastRowBytes = 256;

std::optional<std::string> obstacle(const Op& load, const Op& store, const Target& target,
                                    const passes::Alignment& alignment,
                                    const passes::Origins& origins) {
  if (!target.chip().tma) return "this GPU has no TMA";
  const auto axis = alignment.contiguous_axis(load);
  if (!axis || axis != alignment.contiguous_axis(store))
    return "no axis of the tile has unit stride in both arrays";
  for (const Op* access : {&load, &store}) {
    if (target.spans_network() && origins.of(access->operands[0]).remote)
      return "it may cross the network";
    if (alignment.row_alignment(*access) < 16)
      return "its rows are not known to start at multiples of 16 bytes";
  }
  const Type& tile = load.result()->type;
  if (tile_bytes(tile) < kLeastBytes || tile.shape[*axis] * byte_width(tile.dtype) < kLeastRowBytes)
    return "the tile has less than 4 KiB, or its rows less than 256 bytes";
  return std::nullopt;
}

/// The threads make the copy after all where TMA turns it down, as at an array's edge.
void use_tma(Op& load, Op& store, Value* copier, std::size_t axis, const Plan& plan) {
  const Type& tile = load.result()->type;
  Cursor at = Cursor::after(store);
  Values operands(store.operands.begin(), store.operands.end() - 1);
  operands.insert(operands.end(), load.operands.begin(), load.operands.end());
  operands.push_back(at.value(OpCode::shared_alloc, {},
                              Type::shared(tile.dtype, tile.shape, Boxes(tile, axis).offsets),
                              {{Attr::bytes, std::min(tile_bytes(tile), plan.scratch_bytes)}}));
  operands.push_back(copier);
  Value* done =
      at.value(OpCode::bulk_copy, operands, Type::scalar(DType::bool_), {{Attr::axis, axis}});
  Op& branch = at.add(OpCode::if_, {done});
  Cursor::at_end(branch.add_region(), at.location()).add(OpCode::yield);
  Cursor otherwise = Cursor::at_end(branch.add_region(), at.location());
  otherwise.take(load);
  otherwise.take(store);
  otherwise.add(OpCode::yield);
}

}  // namespace

void lower_copies(Kernel& kernel, const Plan& plan, Remarks& remarks) {
  std::vector<Op*> stores;
  for (Op* op : all_ops(*kernel.body)) {
    if (op->code == OpCode::copy) stores.push_back(&passes::expand_copy(*op));
  }
  if (stores.empty()) return;
  const passes::Alignment alignment(kernel);
  const passes::Origins origins(kernel);
  Value* copier = nullptr;
  for (Op* store : stores) {
    Op& load = *store->operands.back()->op;
    if (const auto reason = obstacle(load, *store, plan.target, alignment, origins)) {
      remarks.add(*store, "this copy goes through registers: " + *reason);
      continue;
    }
    if (copier == nullptr) {
      copier = Cursor::at_start(*kernel.body, kernel.location)
                   .value(OpCode::copier, {}, Type::channel(), {{Attr::bytes, 8}});
    }
    use_tma(load, *store, copier, alignment.contiguous_axis(load).value_or(0), plan);
  }
}

}  // namespace tilewire::cuda
