#include <algorithm>

#include "cuda/analysis/effects.h"
#include "cuda/analysis/shared_layouts.h"
#include "cuda/lower/passes.h"
#include "cuda/lower/pipeline/box_additions.h"
#include "passes/dead_code.h"
#include "passes/flow.h"
#include "passes/origins.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

/// Two parts of this size are in flight. With the whole tile, a 128x256 product would lose a stage.
constexpr int kPartBytes = 16 * 1024;

/// How a store must be ordered with the rest of its block.
struct Candidate {
  Op* store;
  std::size_t axis;
  Op* addition;  // the atomic that it stands for, if any
  bool follows_others = false;
  bool precedes_others = false;
  bool repeats = false;
};

/// A store of one part has a buffer of its own, or else `shares` the second of the larger ones'.
void rewrite(const Candidate& candidate, int part_bytes, bool shares) {
  Op& store = *candidate.store;
  Value* array = store.operands[0];
  const bool adds = candidate.addition != nullptr;
  Value* tile = adds ? store.operands.back() : store.operands.back()->op->operands[0];
  const Boxes boxes(tile->type, candidate.axis, part_bytes);
  const int bytes = std::min(tile_bytes(tile->type), std::max(part_bytes, boxes.box_bytes));
  const int parts = tile_bytes(tile->type) / bytes;

  Cursor at = Cursor::before(store);
  Values buffers;
  // Every store of several parts starts in the first buffer and ends in the second, so all of them
  // can use the same two.
  for (int i = 0; i < std::min(parts, 2); ++i) {
    buffers.push_back(at.value(OpCode::shared_alloc, {},
                               Type::shared(tile->type.dtype, tile->type.shape, boxes.offsets),
                               {{Attr::bytes, bytes},
                                {Attr::outlives_uses, true},
                                {Attr::store_buffer, parts > 1 ? i + 1
                                                     : shares  ? 2
                                                               : 0}}));
  }
  // Two TMA stores to one place land in either order. The earlier one is long complete by now.
  if (candidate.repeats) at.add(OpCode::store_wait);
  for (int part = 0; part < parts; ++part) {
    Value* buffer = buffers[part % buffers.size()];
    at.add(OpCode::store_wait, {buffer}, {},
           {{Attr::pending, buffers.size() - 1}, {Attr::source_only, true}});
    at.add(OpCode::shared_store, {buffer, tile}, {}, {{Attr::part, part}});
    at.add(OpCode::fence_async);
    Values operands = store.operands;
    operands.back() = buffer;
    at.add(OpCode::tma_store, operands, {},
           {{Attr::axis, candidate.axis},
            {Attr::part, part},
            {Attr::adds, adds},
            {Attr::proxy_fence, part == 0 && candidate.follows_others},
            {Attr::async, store.attrs.flag(Attr::async)}});
  }
  if (candidate.precedes_others) at.add(OpCode::store_wait, {array});
  store.erase();
  if (adds) candidate.addition->erase();
}

/// For each atomic that TMA might make, the `store` that says where.
std::unordered_map<const Op*, Op*> describe_additions(Kernel& kernel, const passes::Uses& uses,
                                                      const passes::Origins& origins) {
  const passes::Alignment alignment(kernel);
  const IndexPatterns patterns(kernel, alignment);
  std::unordered_map<const Op*, Op*> boxes;
  for (Op* op : all_ops(*kernel.body)) {
    if (!only_adds(*op, uses) || origins.of(op->operands[0]).remote) continue;
    if (op->result()->type.dtype == DType::float64) continue;  // TMA has no such addition
    if (Op* box = box_of(*op, patterns)) boxes[op] = box;
  }
  return boxes;
}

bool changes_layout(const Value* tile) {
  return tile->op != nullptr && tile->op->code == OpCode::convert_layout;
}

}  // namespace

void use_tma_stores(Kernel& kernel, const Plan& plan, Remarks& remarks) {
  // Only a persistent CTA has other work to do while a store drains.
  if (!plan.target.chip().tma || !plan.overlap || !contains(*kernel.body, OpCode::channel)) return;
  const passes::Origins origins(kernel);
  const passes::ProgramOrder order(*kernel.body);
  const passes::Uses uses = passes::find_uses(*kernel.body);
  const std::vector<Op*> ops = all_ops(*kernel.body);
  std::unordered_map<const Op*, Op*> boxes;
  if (plan.tma_additions) boxes = describe_additions(kernel, uses, origins);
  const passes::Alignment alignment(kernel);
  std::vector<Candidate> candidates;
  for (Op* op : ops) {
    const bool adds = boxes.contains(op);
    if (!adds && (op->code != OpCode::store || !changes_layout(op->operands.back()))) continue;
    Op* store = adds ? boxes[op] : op;
    auto obstacle = obstacle_to_boxes(*store, alignment);
    if (!obstacle) obstacle = obstacle_to_tma(*store, alignment, plan.target);
    if (obstacle) {
      if (changes_layout(op->operands.back()))
        remarks.add(*op, "this store does not use TMA: " + *obstacle);
      if (adds) store->erase();
      continue;
    }
    Candidate candidate{store, alignment.contiguous_axis(*store).value_or(0), adds ? op : nullptr};
    candidate.repeats = !adds && !op->attrs.flag(Attr::async) && order.may_precede(*op, *op);
    for (Op* other : ops) {
      if (other == op || (adds && only_adds(*other, uses))) continue;
      const bool overlaps =
          touches_array(*other) && origins.may_overlap(other->operands[0], op->operands[0]);
      candidate.follows_others |= (overlaps || acquires(*other)) && order.may_precede(*other, *op);
      candidate.precedes_others |= (overlaps || releases(*other)) && order.may_precede(*op, *other);
    }
    candidates.push_back(candidate);
  }
  // The buffers of copies from array to array take half of the room.
  const int part_bytes = kPartBytes / (contains(*kernel.body, OpCode::dma) ? 2 : 1);
  int own_bytes = 0;
  for (const Candidate& candidate : candidates) {
    const int bytes = tile_bytes(candidate.store->operands.back()->type);
    if (bytes <= part_bytes) own_bytes += bytes;
    rewrite(candidate, part_bytes, own_bytes > 2 * part_bytes);
  }
  passes::remove_dead_code(*kernel.body);
}

}  // namespace tilewire::cuda
