#include "passes/origins.h"

#include <algorithm>

#include "passes/flow.h"

namespace tilewire::passes {

using namespace ir;

Origins::Origins(const Kernel& kernel) : aliasing_(kernel.aliasing) {
  for (std::size_t i = 0; i < kernel.body->arguments.size(); ++i) {
    origins_[kernel.body->argument(i)].parameters = {i};
  }
  bool changed = true;
  const auto spread = [&](const Value* from, const Value* to, bool remote) {
    if (!to->type.is_array() && to->type.kind != Type::Kind::list) return;
    Origin merged = of(to);
    merged.parameters.insert(of(from).parameters.begin(), of(from).parameters.end());
    merged.remote = merged.remote || remote || of(from).remote;
    changed = changed || merged != of(to);
    origins_[to] = merged;
  };
  while (changed) {
    changed = false;
    walk(*kernel.body, [&](Op& op) {
      if (op.has(kPure) && !op.operands.empty()) {
        spread(op.operands[0], op.result(),
               op.code == OpCode::peer || op.code == OpCode::multicast);
      }
      for (const Flow& flow : flows_from(op)) spread(flow.from(), flow.to, false);
    });
  }
}

const Origins::Origin& Origins::of(const Value* array) const {
  static const Origin nowhere;
  const auto found = origins_.find(array);
  return found == origins_.end() ? nowhere : found->second;
}

bool Origins::may_overlap(const Value* a, const Value* b) const {
  return std::ranges::any_of(of(a).parameters, [&](std::size_t parameter) {
    const int group = alias_of(parameter).group;
    if (group == 0) return of(b).parameters.contains(parameter);
    return std::ranges::any_of(of(b).parameters,
                               [&](std::size_t other) { return alias_of(other).group == group; });
  });
}

bool Origins::are_indexed_alike(const Value* a, const Value* b) const {
  // A slice made anew in each iteration of a loop is one value, but starts elsewhere each time.
  const Value* whole = a;
  while (a == b && whole->op != nullptr && whole->op->code == OpCode::peer)
    whole = whole->op->operands[0];
  if (!is_parameter(whole) || (a != b && !is_parameter(b))) return false;
  const Alias alias = alias_of(*of(whole).parameters.begin());
  return alias.group == 0 ? a == b : alias.identical;
}

}  // namespace tilewire::passes
