#pragma once

#include "ir/ir.h"
#include "passes/flow.h"

/// Repeating pure operations where their results are needed.
namespace tilewire::passes {

/// Repeats the operations that give `value`, back to those values that `copies` has or that are
/// `available` as they are.
template <class Test>
ir::Value* recompute(ir::Value* value, ir::Cursor& at, ir::ValueMap& copies,
                     const Test& available) {
  if (const auto copy = copies.find(value); copy != copies.end()) return copy->second;
  if (available(value)) return value;
  for (ir::Value* operand : value->op->operands) recompute(operand, at, copies, available);
  return ir::clone(*value->op, at, copies).result();
}

/// Whether one of the regions of `op`, or one within those, defines `value`.
inline bool is_defined_in(const ir::Value* value, const ir::Op& op) {
  const ir::Region* home = home_of(value);
  while (home->parent != nullptr && home->parent != &op) home = home->parent->parent;
  return home->parent != nullptr;
}

/// Calls `visit(user, operand)` for each operand within the regions of `op` that comes from
/// outside.
template <class Visit>
void for_each_capture(const ir::Op& op, const Visit& visit) {
  for (const auto& region : op.regions) {
    for (ir::Op* user : ir::all_ops(*region)) {
      for (ir::Value*& operand : user->operands) {
        if (!is_defined_in(operand, op)) visit(*user, operand);
      }
    }
  }
}

}  // namespace tilewire::passes
