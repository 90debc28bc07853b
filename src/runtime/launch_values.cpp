#include "runtime/launch_values.h"

#include <algorithm>

#include "sync/flag_values.h"
#include "sync/team_ranks.h"

namespace tilewire::runtime {
namespace {

using ir::OpCode;

template <class Values>
std::size_t index_in(const Values& values, const ir::Value* value) {
  return std::ranges::find(values, value, &std::unique_ptr<ir::Value>::get) - values.begin();
}

/// The operands have 32 bits, so that nothing overflows here.
std::optional<std::int64_t> apply(const ir::Op& op, std::int64_t x, std::int64_t y) {
  constexpr int kBits = 32;
  const auto remainder = [&] { return (x % y + y) % y; };
  switch (op.code) {
    case OpCode::add: return x + y;
    case OpCode::sub: return x - y;
    case OpCode::mul: return x * y;
    case OpCode::mod: return y != 0 ? std::optional(remainder()) : std::nullopt;
    case OpCode::floordiv: return y != 0 ? std::optional((x - remainder()) / y) : std::nullopt;
    case OpCode::min: return std::min(x, y);
    case OpCode::max: return std::max(x, y);
    case OpCode::bit_and: return x & y;
    case OpCode::bit_or: return x | y;
    case OpCode::bit_xor: return x ^ y;
    case OpCode::shl: return x << (y & (kBits - 1));
    case OpCode::shr: return x >> (y & (kBits - 1));
    case OpCode::compare:
      return sync::flag_passes(x, op.attrs.get<ir::Compare>(ir::Attr::compare), y, sizeof x);
    default: return std::nullopt;
  }
}

}  // namespace

std::optional<std::int64_t> LaunchValues::evaluate(const ir::Value* value, int depth) const {
  if (depth == 0 || !value->type.is_scalar() || is_float(value->type.dtype)) return std::nullopt;
  if (ir::is_parameter(value)) return static_cast<std::int32_t>(argument(value).scalar);
  if (value->op == nullptr) return std::nullopt;
  const ir::Op& op = *value->op;
  if (op.code == OpCode::constant) return op.attrs.get(ir::Attr::value);
  if (op.code == OpCode::my_pe) return sync::rank_of(team_of(op), pe_);
  if (op.operands.empty()) return std::nullopt;
  const auto x = evaluate(op.operands[0], depth - 1);
  if (!x) return std::nullopt;
  switch (op.code) {
    case OpCode::assume: return x;
    case OpCode::convert: return value->type.dtype == DType::bool_ ? *x != 0 : *x;
    case OpCode::bit_not: return value->type.dtype == DType::bool_ ? *x == 0 : ~*x;
    case OpCode::select: return evaluate(op.operands[*x != 0 ? 1 : 2], depth - 1);
    case OpCode::if_: {
      const ir::Op& end = op.region(*x != 0 ? 0 : 1).terminator();
      if (end.code != OpCode::yield) return std::nullopt;
      return evaluate(end.operands[index_in(op.results, value)], depth - 1);
    }
    default: break;
  }
  const auto y = op.operands.size() == 2 ? evaluate(op.operands[1], depth - 1) : std::nullopt;
  if (!y) return std::nullopt;
  return apply(op, static_cast<std::int32_t>(*x), static_cast<std::int32_t>(*y));
}

bool LaunchValues::skips(const ir::Op& op) const {
  const ir::Op* holder = op.parent->parent;
  if (holder == nullptr) return false;
  if (holder->code == OpCode::if_) {
    const auto condition = integer(holder->operands[0]);
    if (condition && &holder->region(*condition != 0 ? 0 : 1) != op.parent) return true;
  }
  return skips(*holder);
}

const ir::Team& LaunchValues::team_of(const ir::Op& op) const {
  const ir::Value* team = ir::team_of(op);
  return team != nullptr ? *argument(team).team : everyone_;
}

const ir::Argument& LaunchValues::argument(const ir::Value* parameter) const {
  return arguments_[index_in(kernel_.body->arguments, parameter)];
}

}  // namespace tilewire::runtime
