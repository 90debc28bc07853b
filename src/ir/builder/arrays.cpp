#include <algorithm>

#include "ir/builder/fail.h"
#include "ir/builder/operations.h"

namespace tilewire::ir::build {
namespace {

Operand query_axis(Builder& builder, OpCode code, const Operand& array, std::int64_t axis) {
  require_array(array);
  const int normal = normalise_axis(axis, array.rank());
  const DType dtype = array.type.index_dtype;
  const auto& known = (code == OpCode::extent ? array.static_shape : array.static_strides)[normal];
  if (!known) return builder.emit(code, {array}, Type::scalar(dtype), {{Attr::axis, normal}});
  return dtype == DType::int32 ? Operand::loose_integer(*known)
                               : Operand::strict(dtype, Integer{*known});
}

void require_list(const Operand& x) {
  if (x.type.kind != Type::Kind::list) fail_type("Expected a list, but got {}", describe(x));
}

}  // namespace

Operand grid_query(Builder& builder, OpCode code, std::int64_t axis) {
  if (axis < 0 || axis > 2) fail_type("The grid's axes are 0, 1 and 2, not {}", axis);
  return builder.emit(code, {}, Type::scalar(DType::int32), {{Attr::axis, axis}});
}

Operands range_bounds(Builder& builder, const Operand& start, const Operand& stop,
                      const Operand& step) {
  const bool wide =
      start.dtype() == DType::int64 || stop.dtype() == DType::int64 || step.dtype() == DType::int64;
  const DType dtype = wide ? DType::int64 : DType::int32;
  Operands bounds{index_scalar(builder, start, dtype, "the start of a range"),
                  index_scalar(builder, stop, dtype, "the stop of a range"),
                  index_scalar(builder, step, dtype, "the step of a range")};
  if (const auto size = bounds[2].integer(); size && *size <= 0) {
    fail_type("A range's constant step must be positive, but is {}", describe(*size));
  }
  return bounds;
}

Operand extent(Builder& builder, const Operand& array, std::int64_t axis) {
  return query_axis(builder, OpCode::extent, array, axis);
}

Operand stride(Builder& builder, const Operand& array, std::int64_t axis) {
  return query_axis(builder, OpCode::stride, array, axis);
}

Operand slice(Builder& builder, const Operand& array, std::int64_t axis, const Operand& start,
              const Operand& stop) {
  require_array(array);
  const int normal = normalise_axis(axis, array.rank());
  const Operand from = index_scalar(builder, start, array.type.index_dtype, "the start");
  const Operand to = index_scalar(builder, stop, array.type.index_dtype, "the stop");
  const auto first = from.integer();
  const auto last = to.integer();
  if (first.value_or(0) < 0 || last.value_or(0) < 0) {
    fail_type("A slice's start and stop cannot be negative");
  }
  if (first && last && *first > *last) {
    fail_type("The slice starts at {}, after its stop {}", describe(*first), describe(*last));
  }
  if (const auto size = array.static_shape[normal];
      size && (first.value_or(0) > *size || last.value_or(0) > *size)) {
    fail_type("The slice reaches past the extent {} of axis {}", *size, normal);
  }
  Operand view = builder.emit(OpCode::slice, {array, from, to}, array.type, {{Attr::axis, normal}});
  view.static_strides = array.static_strides;
  view.static_shape = array.static_shape;
  view.static_shape[normal].reset();
  if (first && last) view.static_shape[normal] = static_cast<std::int64_t>(*last - *first);
  return view;
}

Operand raw_memory(Builder& builder, const Operand& array) {
  require_array(array);
  return builder.emit(OpCode::raw_memory, {array}, Type::array(array.dtype(), 1, DType::int64));
}

Operand strided_view(Builder& builder, const Operand& array, const Operands& shape,
                     const Operands& strides, bool aligned) {
  require_array(array);
  if (shape.size() != strides.size())
    fail_type("The shape has {} axes, but there are {} strides", shape.size(), strides.size());
  if (shape.size() > kMaxRank) fail_type("An array has at most {} axes", kMaxRank);
  Operands numbers = shape;
  numbers.insert(numbers.end(), strides.begin(), strides.end());
  const bool is_wide = std::ranges::count(numbers, DType::int64, &Operand::dtype) > 0;
  const DType index_dtype = is_wide ? DType::int64 : DType::int32;
  Operands operands{array};
  for (const Operand& number : numbers) {
    operands.push_back(index_scalar(builder, number, index_dtype, "an extent or a stride"));
    if (operands.back().integer().value_or(0) < 0)
      fail_type("An extent or a stride cannot be negative");
  }
  const int rank = static_cast<int>(shape.size());
  Operand view =
      builder.emit(OpCode::strided_view, operands, Type::array(array.dtype(), rank, index_dtype),
                   {{Attr::aligned, aligned}});
  for (int axis = 0; axis < rank; ++axis) {
    if (const auto extent = shape[axis].integer())
      view.static_shape[axis] = static_cast<std::int64_t>(*extent);
    if (const auto stride = strides[axis].integer())
      view.static_strides[axis] = static_cast<std::int64_t>(*stride);
  }
  return view;
}

Operand misalignment(Builder& builder, const Operand& array) {
  require_array(array);
  return builder.emit(OpCode::misalignment, {array}, Type::scalar(DType::int32));
}

Operand list_length(Builder& builder, const Operand& list) {
  require_list(list);
  return builder.emit(OpCode::list_length, {list}, Type::scalar(DType::int32));
}

Operand list_item(Builder& builder, const Operand& list, const Operand& index) {
  require_list(list);
  require_integer_scalar(index, "the index into a list");
  if (index.integer().value_or(0) < 0) fail_type("An index into a list cannot be negative");
  Operand array =
      builder.emit(OpCode::list_item, {list, convert_exactly(builder, index, DType::int32)},
                   Type::array(list.dtype(), list.rank(), list.type.index_dtype));
  array.static_shape = list.static_shape;
  array.static_strides = list.static_strides;
  return array;
}

}  // namespace tilewire::ir::build
