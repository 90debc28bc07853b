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

/// `x` without that axis, whose elements are combined by the binary operation `how`.
inline ir::Value* reduce_along(ir::Cursor& at, ir::Value* x, std::size_t axis, ir::OpCode how) {
  ir::Type type = x->type;
  type.shape.erase(type.shape.begin() + static_cast<std::ptrdiff_t>(axis));
  ir::Op& reduce = at.add(ir::OpCode::reduce, {x}, {type}, {{ir::Attr::axis, axis}});
  ir::Region& region = reduce.add_region();
  const ir::Type scalar = ir::Type::scalar(type.dtype);
  const ir::Values pair{region.add_argument(scalar), region.add_argument(scalar)};
  ir::Cursor inside = ir::Cursor::at_end(region, at.location());
  inside.add(ir::OpCode::yield, {inside.value(how, pair, scalar)});
  return reduce.result();
}

}  // namespace tilewire::cuda
