#include <utility>

#include "ir/builder/fail.h"
#include "ir/builder/operations.h"

namespace tilewire::ir::build {
namespace {

/// A PE or a flag's coordinate. One that does not fit 32 bits must stay out of range, not wrap.
Operand narrow_index(Builder& builder, const Operand& wide, const Operand& narrowed) {
  if (wide.loose || bit_width(wide.dtype()) <= bit_width(narrowed.dtype())) return narrowed;
  const Operand back = builder.emit(OpCode::convert, {narrowed}, wide.type);
  const Operand fits = builder.emit(OpCode::compare, {back, wide}, Type::scalar(DType::bool_),
                                    {{Attr::compare, Compare::eq}});
  const Operand largest =
      builder.emit(OpCode::constant, {}, narrowed.type, {{Attr::value, INT32_MAX}});
  return builder.emit(OpCode::select, {fits, narrowed, largest}, narrowed.type);
}

/// The flag and its value. Flags wrap, so any integer converts: an epoch suits every flag.
Operands flag_operands(Builder& builder, const Operand& flags, const Operands& index,
                       const Operand& value) {
  require_array(flags);
  if (!is_integer(flags.dtype()) || bit_width(flags.dtype()) < 32) {
    fail_type("Flags must be 32- or 64-bit integers, but are {}", name(flags.dtype()));
  }
  if (std::cmp_not_equal(index.size(), flags.rank())) {
    fail_type("The flags have {} axes, so they need as many indices, but got {}", flags.rank(),
              index.size());
  }
  Operands operands{flags};
  for (const Operand& coordinate : index) {
    operands.push_back(
        narrow_index(builder, coordinate,
                     index_scalar(builder, coordinate, flags.type.index_dtype, "an index")));
  }
  require_integer_scalar(value, "the flag's value");
  operands.push_back(convert_exactly(builder, value, flags.dtype()));
  return operands;
}

}  // namespace

Operand my_pe(Builder& builder) {
  return builder.emit(OpCode::my_pe, {}, Type::scalar(DType::int32));
}

Operand peer(Builder& builder, const Operand& array, const Operand& pe) {
  require_array(array);
  require_integer_scalar(pe, "the PE");
  Operand remote = builder.emit(
      OpCode::peer, {array, narrow_index(builder, pe, convert_exactly(builder, pe, DType::int32))},
      array.type);
  remote.static_shape = array.static_shape;
  remote.static_strides = array.static_strides;
  return remote;
}

void signal(Builder& builder, Combine how, const Operand& flags, const Operands& index,
            const Operand& value) {
  if (how != Combine::add && how != Combine::set) fail_type("A signal can only add or set");
  builder.add(OpCode::signal, flag_operands(builder, flags, index, value), {},
              {{Attr::combine, how}});
}

Operand wait(Builder& builder, Compare how, const Operand& flags, const Operands& index,
             const Operand& value) {
  return builder.emit(OpCode::wait, flag_operands(builder, flags, index, value),
                      Type::scalar(flags.dtype()), {{Attr::compare, how}});
}

Operand epoch(Builder& builder, const Operand& flags) {
  require_array(flags);
  return builder.emit(OpCode::epoch, {flags}, Type::scalar(DType::int32));
}

Operand all_reduce(Builder& builder, Combine how, const Operand& tile) {
  require_tile(tile, "the value to reduce");
  if (how == Combine::set) fail_type("A reduction cannot set");
  const bool bitwise = how == Combine::bit_and || how == Combine::bit_or || how == Combine::bit_xor;
  if (bitwise && is_float(tile.dtype())) {
    fail_type("A bitwise reduction needs integers or booleans, but got {}", describe(tile));
  }
  const Operand input = bitwise ? tile : positive(builder, tile);
  return builder.emit(OpCode::all_reduce, {input}, input.type, {{Attr::combine, how}});
}

}  // namespace tilewire::ir::build
