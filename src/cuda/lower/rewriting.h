#pragma once

#include <vector>

#include "ir/ir.h"

/// Small steps that several passes take.
namespace tilewire::cuda {

inline ir::Value* is_below(ir::Cursor& at, ir::Value* x, ir::Value* y) {
  return at.value(ir::OpCode::compare, {x, y}, ir::Type::scalar(DType::bool_),
                  {{ir::Attr::compare, ir::Compare::lt}});
}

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

/// Moves operations of `place`'s region, in this order, right behind it.
inline void move_behind(ir::Op& place, const std::vector<ir::Op*>& ops) {
  ir::Op* last = &place;
  for (ir::Op* op : ops) {
    if (std::next(last->position) != op->position) ir::Cursor::after(*last).take(*op);
    last = op;
  }
}

}  // namespace tilewire::cuda
