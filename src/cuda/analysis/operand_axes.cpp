#include "cuda/analysis/operand_axes.h"

#include "cuda/analysis/effects.h"
#include "cuda/analysis/element_bits.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

/// The axis whose upper half `bit` of the element number selects.
std::optional<Axis> axis_topped_by(const Shape& shape, std::uint32_t bit) {
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1 && axis_bits(shape, axis).back() == bit) return static_cast<Axis>(axis);
  }
  return std::nullopt;
}

}  // namespace

const Value* subject_of(const Op& op) {
  return op.results.empty() ? op.operands.back() : op.result();
}

std::optional<Axis> operand_axis(const Op& op, std::size_t i, Axis axis) {
  const Shape& shape = subject_of(op)->type.shape;
  const Shape& own = op.operands[i]->type.shape;
  const Axis last = static_cast<Axis>(shape.size()) - 1;
  const auto along = op.attrs.get<Axis>(Attr::axis);
  if (shape[axis] == 1 || op.attrs.get<Order>(Attr::order) > Order::relaxed) return std::nullopt;
  if (op.has(kElementwise)) return axis;
  switch (op.code) {
    case OpCode::reshape:
    case OpCode::permute:
    case OpCode::broadcast: {
      const std::uint32_t bit = evaluate(source_map(op), axis_bits(shape, axis).back());
      return bit == 0 ? kWhole : axis_topped_by(own, bit);
    }
    case OpCode::reduce: return axis < along ? axis : axis + 1;
    case OpCode::scan: return axis != along ? std::optional(axis) : std::nullopt;
    case OpCode::cat:
    case OpCode::extract:
    case OpCode::insert:
      if (own.empty()) return kWhole;
      return own[axis] == shape[axis] ? std::optional(axis) : std::nullopt;
    case OpCode::mma:
      return (i == 0 && axis == last) || (i == 1 && axis == last - 1) ? kWhole : axis;
    case OpCode::load:
    case OpCode::store:
    case OpCode::gather:
    case OpCode::scatter:
    case OpCode::atomic:
    case OpCode::assert_: return own.empty() ? kWhole : axis;
    default: return std::nullopt;
  }
}

std::optional<LoadedTile> loaded_along(const Value* tile, Axis axis) {
  Op* op = tile->op;
  if (op == nullptr || op->attrs.flag(Attr::order)) return std::nullopt;
  if (op->code == OpCode::load) return LoadedTile{op, axis};
  if (!relabels(*op) && op->code != OpCode::bitcast && op->code != OpCode::convert)
    return std::nullopt;
  const Axis inner = operand_axis(*op, 0, axis).value_or(kWhole);
  if (inner == kWhole || op->operands[0]->type.shape[inner] != tile->type.shape[axis])
    return std::nullopt;
  return loaded_along(op->operands[0], inner);
}

Value* load_part(Cursor& at, const Value* tile, Axis axis, int parts, int part) {
  const Op& op = *tile->op;
  Type type = tile->type;
  type.shape[axis] /= parts;
  Values operands = op.operands;
  if (op.code == OpCode::load) {
    Value*& start = operands[1 + axis];
    start = at.value(OpCode::add, {start, at.constant(start->type, part * type.shape[axis])},
                     start->type);
  } else {
    operands[0] = load_part(at, operands[0], operand_axis(op, 0, axis).value_or(0), parts, part);
  }
  Value* loaded = at.value(op.code, operands, type, op.attrs);
  loaded->name = tile->name;
  loaded->op->location = op.location;
  return loaded;
}

}  // namespace tilewire::cuda
