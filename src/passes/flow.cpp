#include "passes/flow.h"

#include <algorithm>
#include <unordered_set>

namespace tilewire::passes {

using namespace ir;

namespace {

enum class Verdict : std::uint8_t { fixed, varies, open };

/// Where `judge` leaves it open, a value is fixed only if a pure operation makes it of fixed ones.
template <class Judge>
bool may_vary(const Value* value, const Judge& judge) {
  std::unordered_set<const Value*> seen{value};
  for (std::vector<const Value*> pending{value}; !pending.empty();) {
    const Value& next = *pending.back();
    pending.pop_back();
    const Verdict verdict = judge(next);
    if (verdict == Verdict::fixed) continue;
    const Op* op = next.op;
    if (verdict == Verdict::varies || op == nullptr || !op->has(kPure) || !op->regions.empty())
      return true;
    for (const Value* operand : op->operands) {
      if (seen.insert(operand).second) pending.push_back(operand);
    }
  }
  return false;
}

bool stands_apart(const Op& op) {
  return op.code == OpCode::role || op.attrs.flag(Attr::transfers);
}

/// Whether each iteration is a transfer or a block of its own.
bool runs_independent_turns(const Op& loop) {
  return stands_apart(loop) || std::ranges::any_of(loop.region().ops, [](const auto& op) {
           return op->code == OpCode::enter_block;
         });
}

}  // namespace

bool is_loop(const Op& op) { return op.code == OpCode::for_ || op.code == OpCode::loop; }

bool counts_upward(const Op& loop) {
  const Op* step = loop.operands[2]->op;
  if (step == nullptr) return false;
  return step->code == OpCode::constant ? step->attrs.get(Attr::value) > 0
                                        : step->code == OpCode::grid_size;
}

std::vector<Flow> flows_from(Op& op) {
  std::vector<Flow> flows;
  Op* target = is_loop(op) ? &op : op.has(kTerminator) ? target_of(op) : nullptr;
  if (target == nullptr || !target->has(kControl)) return flows;
  const bool counted = target->code == OpCode::for_;
  const bool repeats = is_loop(op) || op.code == OpCode::continue_;
  const std::size_t first = op.code == OpCode::for_ ? 3 : 0;
  for (std::size_t operand = first; operand < op.operands.size(); ++operand) {
    const std::size_t i = operand - first;
    if (repeats) flows.push_back({&op, operand, target->region().argument(counted ? i + 1 : i)});
    if (!repeats || counted) flows.push_back({&op, operand, target->result(i)});
  }
  return flows;
}

std::vector<Flow> all_flows(const Region& region) {
  std::vector<Flow> flows;
  walk(region, [&](Op& op) {
    for (const Flow& flow : flows_from(op)) flows.push_back(flow);
  });
  return flows;
}

Op* ancestor_in(const Region& region, Op& op) {
  Op* ancestor = &op;
  while (ancestor != nullptr && ancestor->parent != &region) ancestor = ancestor->parent->parent;
  return ancestor;
}

Op* loop_around(const Op& op) {
  Op* owner = op.parent->parent;
  while (owner != nullptr && !is_loop(*owner)) owner = owner->parent->parent;
  return owner;
}

bool varies_by_block(const Value* value) {
  return may_vary(value, [](const Value& next) {
    if (is_parameter(&next)) return Verdict::fixed;
    if (next.op != nullptr && next.op->code == OpCode::block_id) return Verdict::varies;
    return Verdict::open;
  });
}

bool varies_in(const Value* value, const Op& loop) {
  return may_vary(value, [&](const Value& next) {
    const Region* home = home_of(&next);
    while (home->parent != nullptr && home->parent != &loop) home = home->parent->parent;
    return home->parent == nullptr ? Verdict::fixed : Verdict::open;
  });
}

bool leaves_early(Op& op) {
  if (op.code == OpCode::break_ || op.code == OpCode::continue_) return true;
  if (op.code != OpCode::if_) return false;
  return std::ranges::any_of(op.regions, [](const auto& region) {
    return std::ranges::any_of(region->ops, [](const auto& inner) { return leaves_early(*inner); });
  });
}

bool is_exit(const Region& region) {
  return region.parent != nullptr && region.parent->code == OpCode::if_ &&
         region.terminator().code != OpCode::yield;
}

bool is_on_exit_from(const Region& region, const Op& op) {
  const Region* branch = op.parent;
  while (branch->parent != nullptr && branch->parent->parent != &region)
    branch = branch->parent->parent;
  return is_exit(*branch);
}

bool is_last_use(const Op& op, const Value* value, const std::vector<Op*>& users) {
  const Region& region = *op.parent;
  const auto has_left_before = [&](Op* user) {
    if (!is_on_exit_from(region, *user)) return false;
    return std::any_of(ancestor_in(region, *user)->position, op.parent->ops.end(),
                       [&](const auto& later) { return later.get() == &op; });
  };
  return home_of(value) == &region &&
         std::ranges::count_if(users, has_left_before) + 1 == std::ssize(users);
}

ProgramOrder::ProgramOrder(const Region& body) {
  walk(body, [&](Op& op) { indices_.emplace(&op, static_cast<int>(indices_.size())); });
}

bool ProgramOrder::may_precede(const Op& first, Op& second) const {
  bool innermost = true;
  for (const Op* at = &first; at != nullptr; at = at->parent->parent) {
    const Op* other = ancestor_in(*at->parent, second);
    if (other == nullptr) continue;
    if (at != other && (stands_apart(*at) || stands_apart(*other))) return false;
    // Where both lie in one operation of the innermost region that they share, they are in
    // different branches of it.
    if (innermost && index(*at) < index(*other)) return true;
    innermost = false;
    const Op* owner = at->parent->parent;
    if (owner != nullptr && is_loop(*owner)) return !runs_independent_turns(*owner);
  }
  return false;
}

Uses find_uses(const Region& region) {
  Uses uses;
  walk(region, [&](Op& op) {
    for (const Value* operand : op.operands) uses[operand].push_back(&op);
  });
  return uses;
}

}  // namespace tilewire::passes
