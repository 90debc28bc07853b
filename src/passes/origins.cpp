#include "passes/origins.h"

#include <algorithm>

#include "passes/flow.h"

namespace tilewire::passes {

using namespace ir;

Origins::Origins(const Kernel& kernel) {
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
    return of(b).parameters.contains(parameter);
  });
}

}  // namespace tilewire::passes
