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

Operand pe_operand(Builder& builder, const Operand& pe, std::string_view role) {
  require_integer_scalar(pe, role);
  return narrow_index(builder, pe, convert_exactly(builder, pe, DType::int32));
}

void require_flags(const Operand& flags) {
  require_array(flags);
  if (!is_integer(flags.dtype()) || bit_width(flags.dtype()) < 32) {
    fail_type("Flags must be 32- or 64-bit integers, but are {}", name(flags.dtype()));
  }
}

/// Flags wrap, so any integer converts: an epoch suits every flag.
Operand flag_value(Builder& builder, const Operand& flags, const Operand& value) {
  require_integer_scalar(value, "the flag's value");
  return convert_exactly(builder, value, flags.dtype());
}

Operands flag_operands(Builder& builder, const Operand& flags, const Operands& index,
                       const Operand& value) {
  require_flags(flags);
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
  operands.push_back(flag_value(builder, flags, value));
  return operands;
}

Attributes attributes_of(FlagTest test) {
  const bool is_equality = test.compare == Compare::eq || test.compare == Compare::ne;
  return {{Attr::compare, test.compare},
          {Attr::ordering, is_equality ? FlagOrdering::wrapping : test.ordering}};
}

Operands with_team(Operands operands, const Team& team) {
  if (!team) return operands;
  if (!team->type.is_team()) fail_type("Expected a team, but got {}", describe(*team));
  operands.push_back(*team);
  return operands;
}

Operand view_of(Builder& builder, OpCode code, const Operands& operands) {
  const Operand& array = operands.front();
  require_array(array);
  Operand view = builder.emit(code, operands, array.type);
  view.static_shape = array.static_shape;
  view.static_strides = array.static_strides;
  return view;
}

Operand combinable(Builder& builder, Combine how, const Operand& tile) {
  require_tile(tile, "the value to reduce");
  if (how == Combine::set) fail_type("A reduction cannot set");
  const bool bitwise = how == Combine::bit_and || how == Combine::bit_or || how == Combine::bit_xor;
  if (bitwise && is_float(tile.dtype())) {
    fail_type("A bitwise reduction needs integers or booleans, but got {}", describe(tile));
  }
  return bitwise ? tile : positive(builder, tile);
}

/// The type of one row of `rows`, which must have one for each member.
Type row_of(const Builder& builder, const Operand& rows, const Team& team) {
  require_tile(rows, "the rows");
  const int members = n_pes(builder, team);
  if (rows.shape().empty() || rows.shape()[0] != rows_for(members)) {
    fail_type("The first axis must have pe_rows() = {} rows for {} PEs, but the tile is {}",
              rows_for(members), members, describe(rows));
  }
  return Type::tile(rows.dtype(), {rows.shape().begin() + 1, rows.shape().end()});
}

}  // namespace

int n_pes(const Builder& builder, const Team& team) {
  if (team) return with_team({}, team).back().type.members;
  if (builder.n_pes() == 0) {
    fail(ErrorKind::comm, "The number of PEs needs a world: launch this kernel inside ct.comm.run");
  }
  return builder.n_pes();
}

Operand my_pe(Builder& builder, const Team& team) {
  return builder.emit(OpCode::my_pe, with_team({}, team), Type::scalar(DType::int32));
}

Operand peer(Builder& builder, const Operand& array, const Operand& pe, const Team& team) {
  return view_of(builder, OpCode::peer,
                 with_team({array, pe_operand(builder, pe, "the PE")}, team));
}

Operand multicast(Builder& builder, const Operand& array, const Team& team) {
  n_pes(builder, team);
  return view_of(builder, OpCode::multicast, with_team({array}, team));
}

Operand multimem(Builder& builder, const Operand& array, const Operand& bytes) {
  return view_of(builder, OpCode::multimem, {array, bytes});
}

void signal(Builder& builder, Combine how, const Operand& flags, const Operands& index,
            const Operand& value) {
  if (how != Combine::add && how != Combine::set) fail_type("A signal can only add or set");
  builder.add(OpCode::signal, flag_operands(builder, flags, index, value), {},
              {{Attr::combine, how}});
}

Operand wait(Builder& builder, FlagTest how, const Operand& flags, const Operands& index,
             const Operand& value) {
  return builder.emit(OpCode::wait, flag_operands(builder, flags, index, value),
                      Type::scalar(flags.dtype()), attributes_of(how));
}

Operand wait_any(Builder& builder, FlagTest how, const Operand& flags, const Operand& value) {
  require_flags(flags);
  if (flags.rank() != 1) fail_type("wait_any needs 1-D flags, but got {}", describe(flags));
  return builder.emit(OpCode::wait_any, {flags, flag_value(builder, flags, value)},
                      Type::scalar(DType::int32), attributes_of(how));
}

Operand test(Builder& builder, FlagTest how, const Operand& flags, const Operands& index,
             const Operand& value) {
  return builder.emit(OpCode::test, flag_operands(builder, flags, index, value),
                      Type::scalar(DType::bool_), attributes_of(how));
}

Operand epoch(Builder& builder, const Operand& flags) {
  require_array(flags);
  return builder.emit(OpCode::epoch, {flags}, Type::scalar(DType::int32));
}

void transfers(Builder& builder, const Operand& count,
               const std::function<void(const Operand&)>& transfer) {
  if (builder.nesting() > 0) {
    fail_type(
        "A launch makes its transfers whatever its blocks do, so they cannot stand in a run-time "
        "branch or loop, nor after a return");
  }
  require_integer_scalar(count, "the number of transfers");
  Op& loop = builder.begin_for(Operand::strict(DType::int32, Integer{0}),
                               cast_implicitly(builder, count, DType::int32, "their number"),
                               Operand::strict(DType::int32, Integer{1}));
  loop.attrs.set({Attr::transfers, true});
  builder.move_to(loop.region());
  transfer(builder.operand_for(loop.region().argument(0)));
  builder.move_to(*loop.parent);
  builder.terminate(loop.region(), OpCode::continue_, {});
}

void arrive(Builder& builder, const Team& team) {
  builder.add(OpCode::arrive, with_team({}, team));
}

void await_arrivals(Builder& builder, const Team& team) {
  builder.add(OpCode::await_arrivals, with_team({}, team));
}

Operand all_reduce(Builder& builder, Combine how, const Operand& tile, const Team& team) {
  const Operand input = combinable(builder, how, tile);
  return builder.emit(OpCode::all_reduce, with_team({input}, team), input.type,
                      {{Attr::combine, how}});
}

Operand pe_broadcast(Builder& builder, const Operand& tile, const Operand& root, const Team& team) {
  require_tile(tile, "the value to broadcast");
  return builder.emit(OpCode::pe_broadcast,
                      with_team({tile, pe_operand(builder, root, "the root")}, team), tile.type);
}

Operand all_gather(Builder& builder, const Operand& tile, const Team& team) {
  require_tile(tile, "the value to gather");
  Shape shape = tile.shape();
  shape.insert(shape.begin(), rows_for(n_pes(builder, team)));
  return builder.emit(OpCode::all_gather, with_team({tile}, team), Type::tile(tile.dtype(), shape));
}

Operand reduce_scatter(Builder& builder, Combine how, const Operand& rows, const Team& team) {
  const Operand input = combinable(builder, how, rows);
  return builder.emit(OpCode::reduce_scatter, with_team({input}, team),
                      row_of(builder, input, team), {{Attr::combine, how}});
}

Operand all_to_all(Builder& builder, const Operand& rows, const Team& team) {
  row_of(builder, rows, team);
  return builder.emit(OpCode::all_to_all, with_team({rows}, team), rows.type);
}

}  // namespace tilewire::ir::build
