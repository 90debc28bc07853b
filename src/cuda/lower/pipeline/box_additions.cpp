#include "cuda/lower/pipeline/box_additions.h"

#include "cuda/analysis/effects.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

/// Computes a tile's first element as a scalar; null if it follows from more than arithmetic.
Value* first_element(Value* tile, Cursor& at, ValueMap& known) {
  const Type scalar = Type::scalar(tile->type.dtype);
  if (tile->type == scalar) return tile;
  if (is_single(tile)) return at.value(OpCode::reshape, {tile}, scalar);
  if (const auto found = known.find(tile); found != known.end()) return found->second;
  const Op* op = tile->op;
  if (op == nullptr) return nullptr;
  if (op->code == OpCode::iota) return at.constant(scalar, 0);
  if (moves_elements(*op) || op->code == OpCode::reshape || op->code == OpCode::convert_layout)
    return first_element(op->operands[0], at, known);
  if (!op->has(kElementwise) && op->code != OpCode::constant) return nullptr;
  Values operands;
  for (Value* operand : op->operands) {
    if (operands.emplace_back(first_element(operand, at, known)) == nullptr) return nullptr;
  }
  return known[tile] = at.value(op->code, operands, scalar, op->attrs);
}

}  // namespace

bool only_adds(const Op& op, const passes::Uses& uses) {
  return op.code == OpCode::atomic && !uses.contains(op.result()) &&
         op.attrs.get<Combine>(Attr::combine) == Combine::add &&
         op.attrs.get<Order>(Attr::order) == Order::relaxed &&
         op.attrs.get<Scope>(Attr::scope) != Scope::system;
}

Op* box_of(Op& atomic, const IndexPatterns& patterns) {
  Value* array = atomic.operands[0];
  const std::optional<Shape> box = patterns.box_of(atomic);
  if (!box || is_single(atomic.result())) return nullptr;
  Cursor at = Cursor::before(atomic);
  ValueMap known;
  Values operands{array};
  for (std::size_t axis = 0; axis < box->size(); ++axis) {
    Value* origin = first_element(atomic.operands[1 + axis], at, known);
    if (origin == nullptr || origin->type.dtype != array->type.index_dtype) return nullptr;
    operands.push_back(origin);
  }
  // Shared memory takes any layout.
  Value* tile = atomic.operands.back();
  if (tile->op != nullptr && tile->op->code == OpCode::convert_layout) tile = tile->op->operands[0];
  Type type = tile->type;
  type.shape = *box;
  operands.push_back(at.value(OpCode::reshape, {tile}, type));
  return &at.add(OpCode::store, operands, {}, {{Attr::network, atomic.attrs.flag(Attr::network)}});
}

}  // namespace tilewire::cuda
