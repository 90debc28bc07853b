#pragma once

#include <vector>

#include "ir/ir.h"

/// Small steps that several passes take.
namespace tilewire::cuda {

inline ir::Value* is_below(ir::Cursor& at, ir::Value* x, ir::Value* y) {
  return at.value(ir::OpCode::compare, {x, y}, ir::Type::scalar(DType::bool_),
                  {{ir::Attr::compare, ir::Compare::lt}});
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
