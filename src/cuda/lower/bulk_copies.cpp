#include <algorithm>

#include "cuda/lower/passes.h"
#include "cuda/shared_layouts.h"
#include "passes/flow.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

/// The highest latency hint, which `comm.copy` gives its load.
constexpr int kSlowest = 10;
/// Below these, waiting for TMA takes longer than the threads' own loads and stores.
constexpr int kLeastBytes = 4096;
constexpr int kLeastRowBytes = 256;

std::optional<std::string> obstacle(const Op& load, const Op& store, const Target& target,
                                    const passes::Alignment& alignment) {
  if (!target.hopper()) return "only Hopper has TMA";
  const auto axis = alignment.contiguous_axis(load);
  if (!axis || axis != alignment.contiguous_axis(store))
    return "no axis of the tile has unit stride in both arrays";
  for (const Op* access : {&load, &store}) {
    if (access->attrs.flag(Attr::order)) return "it has a memory order";
    if (access->attrs.flag(Attr::no_tma)) return "allow_tma is False";
    if (multicast_of(access->operands[0]) != nullptr) return "it goes through the switch";
    if (access->attrs.flag(Attr::network)) return "it may cross the network";
    if (alignment.row_alignment(*access) < 16)
      return "its rows are not known to start at multiples of 16 bytes";
  }
  const Type& tile = load.result()->type;
  if (tile_bytes(tile) < kLeastBytes || tile.shape[*axis] * byte_width(tile.dtype) < kLeastRowBytes)
    return "the tile has less than 4 KiB, or its rows less than 256 bytes";
  return std::nullopt;
}

/// The threads make the copy after all where TMA turns it down, as at an array's edge.
void rewrite(Op& load, Op& store, Value* copier, std::size_t axis, const Plan& plan) {
  const Type& tile = load.result()->type;
  Cursor at = Cursor::before(store);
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

void use_bulk_copies(Kernel& kernel, const Plan& plan, Remarks& remarks) {
  const passes::Alignment alignment(kernel);
  const passes::Uses uses = passes::find_uses(*kernel.body);
  Value* copier = nullptr;
  for (Op* store : all_ops(*kernel.body)) {
    Op* load = store->code == OpCode::store ? store->operands.back()->op : nullptr;
    if (load == nullptr || load->code != OpCode::load ||
        load->attrs.get(Attr::latency) != kSlowest || load->parent != store->parent ||
        uses.at(load->result()).size() > 1 ||
        !std::all_of(std::next(load->position), store->position,
                     [](const auto& between) { return between->has(kPure); })) {
      continue;
    }
    if (const auto reason = obstacle(*load, *store, plan.target, alignment)) {
      remarks.add(*store, "this copy goes through registers: " + *reason);
      continue;
    }
    if (copier == nullptr) {
      copier = Cursor::at_start(*kernel.body, kernel.location)
                   .value(OpCode::copier, {}, Type::ring(), {{Attr::bytes, 8}});
    }
    rewrite(*load, *store, copier, alignment.contiguous_axis(*load).value_or(0), plan);
  }
}

}  // namespace tilewire::cuda
