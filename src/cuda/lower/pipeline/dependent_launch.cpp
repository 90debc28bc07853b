#include <algorithm>

#include "cuda/analysis/effects.h"
#include "cuda/lower/passes.h"
#include "passes/dead_code.h"

// Programmatic dependent launch: which of a CTA's warps wait for the previous kernel, and where.
namespace tilewire::cuda {
namespace {

using namespace ir;

bool is_wait(const Op* op) { return op->code == OpCode::await_previous_grid; }

Op& channel_of_fill(const Op& fill) { return *fill.operands.back()->op; }

/// Whether the producer follows anything but the kernel's arguments, or the sender is taken.
bool ties_roles(const Op* op) {
  if (op->code == OpCode::channel) return op->attrs.get<Role>(Attr::to) != Role::consumer;
  return op->attrs.flag(Attr::role) || op->attrs.flag(Attr::async);
}

}  // namespace

std::vector<OpCode> lift_first_wait(Kernel& kernel) {
  std::vector<OpCode> lifted;
  for (const auto& op : kernel.body->ops) {
    // The launch's transfers have been moved to the top, and they must wait too.
    if (op->has(kPure) || holds_transfers(*op)) continue;
    if (!is_wait(op.get()) && op->code != OpCode::launch_next_grid) break;
    lifted.push_back(op->code);
    if (op->code == OpCode::launch_next_grid) continue;
    op->erase();
    return lifted;
  }
  return {};
}

void split_producer(Kernel& kernel, const Plan& plan) {
  const std::vector<Op*> ops = all_ops(*kernel.body);
  const auto wait = std::ranges::find_if(ops, is_wait);
  const int ctas = kernel.hints.num_ctas;
  const bool may_cluster = ctas > 1 || (ctas == 0 && plan.threads > kWarpgroup);
  if (wait == ops.end() || may_cluster || std::ranges::any_of(ops, ties_roles)) return;
  std::vector<Op*> early;
  std::vector<Op*> late;
  for (auto at = ops.begin(); at != ops.end(); ++at) {
    if (!fills_channel(**at)) continue;
    if ((*at)->code != OpCode::tma_load || !is_parameter((*at)->operands[0])) return;
    (at < wait ? early : late).push_back(*at);
  }
  const auto share_a_channel = [](const Op* a, const Op* b) {
    return &channel_of_fill(*a) == &channel_of_fill(*b);
  };
  if (early.empty() || std::ranges::find_first_of(early, late, share_a_channel) != early.end())
    return;
  for (Op* fill : late) channel_of_fill(*fill).attrs.set({Attr::from, Role::sender});
}

void let_producer_run_ahead(Kernel& kernel) {
  for (const Op* role : roles_of(kernel)) {
    if (role->attrs.get<Role>(Attr::role) != Role::producer) continue;
    const std::vector<Op*> ops = all_ops(role->region());
    const auto wait = std::ranges::find_if(ops, is_wait);
    if (wait == ops.end() ||
        std::any_of(wait, ops.end(), [](const Op* op) { return touches_array(*op); }))
      return;
    for (Op* op : ops) {
      if (is_wait(op)) op->erase();
    }
    passes::remove_dead_code(*kernel.body);
    return;
  }
}

}  // namespace tilewire::cuda
