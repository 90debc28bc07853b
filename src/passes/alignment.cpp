#include "passes/alignment.h"

#include <algorithm>

#include "passes/flow.h"

namespace tilewire::passes {
namespace {

using namespace ir;

constexpr int kWidestAccess = 16;

bool has_axis(std::uint32_t axes, std::size_t axis) { return (axes >> axis & 1U) != 0; }

}  // namespace

Value* accessed_tile(const Op& access) {
  return access.code == OpCode::load ? access.result() : access.operands.back();
}

Alignment::Alignment(const Kernel& kernel) {
  for (std::size_t i = 0; i < kernel.facts.size(); ++i) {
    known_[kernel.body->argument(i)] = {kernel.facts[i]};
  }
  bool changed = true;
  const auto meet = [&](const Value* value, const Known& also) {
    const auto [entry, added] = known_.try_emplace(value, also);
    const Known before = entry->second;
    Known& known = entry->second;
    known.facts.aligned = known.facts.aligned && also.facts.aligned;
    known.facts.unit_strides &= also.facts.unit_strides;
    known.facts.aligned_strides &= also.facts.aligned_strides;
    known.has_own_layout = known.has_own_layout || also.has_own_layout;
    known.zero_bits = std::min(known.zero_bits, also.zero_bits);
    changed = changed || added || known != before;
  };
  while (changed) {
    changed = false;
    walk(*kernel.body, [&](Op& op) {
      if (op.has(kPure) && op.results.size() == 1) meet(op.result(), derive(op));
      if (op.code == OpCode::for_) {
        const int zeros = std::min(zero_bits(op.operands[0]), zero_bits(op.operands[2]));
        meet(op.region().argument(0), {{}, zeros});
      }
      for (const Flow& flow : flows_from(op))
        meet(flow.to, {facts(flow.from()), zero_bits(flow.from()), has_own_layout(flow.from())});
    });
  }
}

Alignment::Known Alignment::derive(const Op& op) const {
  const auto zeros = [&](std::size_t i) { return zero_bits(op.operands[i]); };
  const Type& type = op.result()->type;
  const auto axis = op.attrs.get<std::size_t>(Attr::axis);
  if (op.code == OpCode::undefined) return {{true, ~0U, ~0U}, kMostZeroBits};
  if (type.is_array()) {
    ArrayFacts view = facts(op.operands[0]);
    if (op.code == OpCode::raw_memory) return {{view.aligned, 1, 0}};
    if (op.code == OpCode::strided_view) return derive_strided_view(op);
    if (op.code == OpCode::slice && !has_axis(view.aligned_strides, axis)) {
      view.aligned =
          view.aligned && zeros(1) + zeros_of(byte_width(type.dtype)) >= zeros_of(kWidestAccess);
    }
    return {view, 0, has_own_layout(op.operands[0])};
  }
  if (!type.is_tile() || !is_integer(type.dtype) || type.size() != 1) return {};
  switch (op.code) {
    case OpCode::constant: return {{}, zeros_of(op.attrs.get(Attr::value))};
    case OpCode::assume: return {{}, std::max(zeros(0), zeros_of(op.attrs.get(Attr::divisor)))};
    case OpCode::mul: return {{}, std::min(zeros(0) + zeros(1), kMostZeroBits)};
    case OpCode::bit_and: return {{}, std::max(zeros(0), zeros(1))};
    case OpCode::select: return {{}, std::min(zeros(1), zeros(2))};
    case OpCode::add:
    case OpCode::sub:
    case OpCode::min:
    case OpCode::max:
    case OpCode::mod: return {{}, std::min(zeros(0), zeros(1))};
    case OpCode::neg:
    case OpCode::convert:
    case OpCode::reshape: return {{}, is_integer(op.operands[0]->type.dtype) ? zeros(0) : 0};
    default: return {};
  }
}

Alignment::Known Alignment::derive_strided_view(const Op& op) const {
  const Type& type = op.result()->type;
  ArrayFacts view{op.attrs.flag(Attr::aligned) || facts(op.operands[0]).aligned};
  for (int axis = 0; axis < type.rank; ++axis) {
    const Value* stride = op.operands[1 + type.rank + axis];
    const bool is_constant = stride->op != nullptr && stride->op->code == OpCode::constant;
    if (is_constant && stride->op->attrs.get(Attr::value) == 1) view.unit_strides |= 1U << axis;
    if (zero_bits(stride) + zeros_of(byte_width(type.dtype)) >= zeros_of(kWidestAccess))
      view.aligned_strides |= 1U << axis;
  }
  return {view, 0, true};
}

bool Alignment::has_own_layout(const Value* array) const {
  const auto found = known_.find(array);
  return found != known_.end() && found->second.has_own_layout;
}

ArrayFacts Alignment::facts(const Value* array) const {
  const auto found = known_.find(array);
  return found == known_.end() ? ArrayFacts{} : found->second.facts;
}

int Alignment::zero_bits(const Value* scalar) const {
  const auto found = known_.find(scalar);
  return found == known_.end() ? 0 : found->second.zero_bits;
}

std::optional<std::size_t> Alignment::contiguous_axis(const Op& access) const {
  const Shape& shape = accessed_tile(access)->type.shape;
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] > 1 && has_axis(facts(access.operands[0]).unit_strides, axis)) return axis;
  }
  return std::nullopt;
}

bool Alignment::rows_are_aligned(const Value* array, std::size_t axis) const {
  const ArrayFacts known = facts(array);
  for (std::size_t other = 0; other < static_cast<std::size_t>(array->type.rank); ++other) {
    if (other != axis && !has_axis(known.aligned_strides, other)) return false;
  }
  return known.aligned;
}

int Alignment::row_alignment(const Op& access) const {
  const int element = byte_width(access.operands[0]->type.dtype);
  const auto contiguous = contiguous_axis(access);
  if (!contiguous || !rows_are_aligned(access.operands[0], *contiguous)) return element;
  const int zeros = std::min(zero_bits(access.operands[1 + *contiguous]), zeros_of(kWidestAccess));
  return std::min(element << zeros, kWidestAccess);
}

std::uint32_t Alignment::off_grid_axes(const Op& access, const Shape& shape) const {
  std::uint32_t axes = 0;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (zero_bits(access.operands[1 + axis]) < zeros_of(shape[axis])) axes |= 1U << axis;
  }
  return axes;
}

}  // namespace tilewire::passes
