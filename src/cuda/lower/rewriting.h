#pragma once

#include <vector>

#include "ir/ir.h"

/// Small steps that several passes take.
namespace tilewire::cuda {

inline ir::Value* is_below(ir::Cursor& at, ir::Value* x, ir::Value* y) {
  return at.value(ir::OpCode::compare, {x, y}, ir::Type::scalar(DType::bool_),
                  {{ir::Attr::compare, ir::Compare::lt}});
}

/// Leaves `loop`, whose results then mean nothing.
inline void break_if(ir::Cursor& at, ir::Value* condition, const ir::Op& loop) {
  using ir::OpCode;
  ir::Op& branch = at.add(OpCode::if_, {condition});
  ir::Cursor then = ir::Cursor::at_end(branch.add_region(), at.location());
  ir::Values results;
  for (const auto& result : loop.results)
    results.push_back(then.value(OpCode::undefined, {}, result->type));
  then.add(OpCode::break_, results);
  ir::Cursor::at_end(branch.add_region(), at.location()).add(OpCode::yield);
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
