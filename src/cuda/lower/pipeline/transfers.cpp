#include "passes/transfers.h"

#include <algorithm>

#include "cuda/analysis/effects.h"
#include "cuda/lower/passes.h"
#include "cuda/lower/rewriting.h"
#include "passes/alignment.h"
#include "passes/copies.h"
#include "passes/multicast.h"

namespace tilewire::cuda {
namespace {

using namespace ir;
using Obstacle = std::optional<std::string>;

/// What a GEMM with four stages of 48 KiB can spare, if its stores make do with as much.
constexpr int kDmaBytes = 16 * 1024;

Obstacle obstacle_to_dma(const Op& op, const Plan& plan, const passes::Alignment& alignment) {
  if (!plan.target.chip().tma) return "this GPU has no TMA";
  if (plan.target.spans_network()) return "it may cross the network";
  if (!plan.transfer_roles) return "the kernel has no room for another warp";
  if (!std::ranges::all_of(op.results, [](const auto& x) { return is_single(x.get()); }))
    return "it computes on tiles";
  if (op.code != OpCode::copy_array) return std::nullopt;
  const std::size_t last = op.operands[0]->type.rank - 1;
  for (const Value* array : {op.operands[0], passes::source_of(op)}) {
    if ((alignment.facts(array).unit_strides >> last & 1U) == 0)
      return "its last axis does not have unit stride";
    if (!alignment.rows_are_aligned(array, last))
      return "its rows are not known to start at multiples of 16 bytes";
  }
  return std::nullopt;
}

/// Turns the counted loop into one that draws its iterations, and moves that to the kernel's start.
Op& draw_iterations(Op& counted) {
  Op& loop = Cursor::at_start(*counted.parent, counted.location)
                 .add(OpCode::loop, {}, {}, {{Attr::transfers, true}});
  Cursor at = Cursor::at_end(loop.add_region(), loop.location);
  Value* number = at.value(OpCode::next_transfer, {counted.operands[1]}, counted.operands[1]->type);
  break_if(at, is_below(at, number, at.constant(number->type, 0)), loop);
  Region& body = counted.region();
  replace_uses(body, {{body.argument(0), number}});
  while (!body.ops.empty()) at.take(*body.ops.front());
  counted.erase();
  passes::make_self_contained(loop);
  return loop;
}

void give_to_role(Op& loop) {
  Op& role = Cursor::before(loop).add(OpCode::role, {}, {}, {{Attr::role, Role::dma}});
  Cursor at = Cursor::at_end(role.add_region(), role.location);
  at.take(loop);
  at.add(OpCode::yield);
}

}  // namespace

void lower_transfers(Kernel& kernel, const Plan& plan, Remarks& remarks) {
  const std::vector<Op*> ops = all_ops(*kernel.body);
  const auto loop = std::ranges::find_if(ops, [](const Op* op) { return holds_transfers(*op); });
  if (loop == ops.end() && !contains(*kernel.body, OpCode::copy_array)) return;
  const passes::Alignment alignment(kernel);
  std::vector<std::vector<Op*>> copies(2);  // of the launch's transfers, and of the blocks
  Obstacle keeps_from_role = loop != ops.end() ? obstacle_to_dma(**loop, plan, alignment) : "";
  for (Op* op : ops) {
    const bool is_transfer =
        loop != ops.end() && passes::ancestor_in((*loop)->region(), *op) != nullptr;
    const bool is_copy = op->code == OpCode::copy_array;
    if (!is_transfer && !op->attrs.flag(Attr::async)) {
      if (is_copy) passes::expand_array_copy(*op);
      continue;
    }
    if (!is_transfer && !is_copy) continue;
    const Obstacle obstacle = obstacle_to_dma(*op, plan, alignment);
    if (obstacle && (is_copy || !keeps_from_role))
      remarks.add(*op, "this transfer does not overlap the blocks' work: " + *obstacle);
    if (obstacle && is_transfer) keeps_from_role = obstacle;
    if (is_copy && obstacle) passes::expand_array_copy(*op);
    if (is_copy && !obstacle) copies[is_transfer ? 0 : 1].push_back(op);
  }
  if (keeps_from_role) {
    for (Op* copy : std::exchange(copies[0], {})) passes::expand_array_copy(*copy);
  }
  if (loop != ops.end()) {
    Op& drawing = draw_iterations(**loop);
    if (!keeps_from_role) give_to_role(drawing);
  }

  // What TMA does not copy to all members, the threads do.
  for (Op* op : all_ops(*kernel.body)) {
    if (op->code == OpCode::copy && multicast_of(op->operands[0]) != nullptr)
      passes::expand_copy(*op);
  }
  passes::expand_multicasts(kernel, plan.target.native_ops().multicasts);

  std::erase(copies, std::vector<Op*>());
  for (const std::vector<Op*>& of_one_role : copies) {
    Value* dma = Cursor::at_start(*kernel.body, kernel.location)
                     .value(OpCode::dma, {}, Type::channel(),
                            {{Attr::bytes, kDmaBytes / std::ssize(copies)}});
    for (Op* copy : of_one_role) copy->operands.push_back(dma);
  }
}

}  // namespace tilewire::cuda
