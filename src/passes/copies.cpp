#include "passes/copies.h"

namespace tilewire::passes {

using namespace ir;

namespace {

template <class Body>
void for_each_step(Cursor& at, Value* array, std::size_t axis, std::int64_t step,
                   const Body& body) {
  const Type index = Type::scalar(array->type.index_dtype);
  Op& loop = at.add(OpCode::for_, {at.constant(index, 0),
                                   at.value(OpCode::extent, {array}, index, {{Attr::axis, axis}}),
                                   at.constant(index, step)});
  Value* start = loop.add_region().add_argument(index);
  Cursor inside = Cursor::at_end(loop.region(), at.location());
  body(inside, start);
  inside.add(OpCode::continue_);
}

void copy_in_tiles(Cursor at, const Op& copy, const Shape& tile, Values origin = {}) {
  Value* source = source_of(copy);
  const std::size_t axis = origin.size();
  if (axis == tile.size()) {
    Values operands{copy.operands[0]};
    operands.insert(operands.end(), origin.begin(), origin.end());
    operands.push_back(source);
    operands.insert(operands.end(), origin.begin(), origin.end());
    at.add(OpCode::copy, operands, {}, {{Attr::shape, AttrValue(tile)}});
    return;
  }
  for_each_step(at, source, axis, tile[axis], [&](Cursor& inside, Value* start) {
    origin.push_back(start);
    copy_in_tiles(inside, copy, tile, origin);
  });
}

void copy_rows(Cursor at, const Op& copy, const Shape& tile) {
  Value* rows = rows_of(copy);
  const Type index = Type::scalar(source_of(copy)->type.index_dtype);
  for_each_step(at, rows, 0, 1, [&](Cursor& inside, Value* i) {
    const auto compare = [&](Compare how, Value* x, Value* y) {
      return inside.value(OpCode::compare, {x, y}, Type::scalar(DType::bool_),
                          {{Attr::compare, how}});
    };
    Value* row = inside.value(OpCode::load, {rows, i}, Type::tile(DType::int32, {1}));
    row = inside.value(OpCode::reshape, {row}, Type::scalar(DType::int32));
    if (row->type != index) row = inside.value(OpCode::convert, {row}, index);
    Value* from_zero = compare(Compare::ge, row, inside.constant(index, 0));
    Value* below =
        compare(Compare::lt, row, inside.value(OpCode::extent, {source_of(copy)}, index));
    Op& branch =
        inside.add(OpCode::if_, {inside.value(OpCode::bit_and, {from_zero, below}, below->type)});
    Cursor then = Cursor::at_end(branch.add_region(), at.location());
    copy_in_tiles(then, copy, tile, {row});
    then.add(OpCode::yield);
    Cursor::at_end(branch.add_region(), at.location()).add(OpCode::yield);
  });
}

}  // namespace

Value* source_of(const Op& copy) {
  return copy.operands[copy.code == OpCode::copy_array ? 1 : copy.operands.size() / 2];
}

Value* rows_of(const Op& copy) {
  const bool has_rows = copy.code == OpCode::copy_array && copy.operands.size() > 2 &&
                        copy.operands[2]->type.is_array();
  return has_rows ? copy.operands[2] : nullptr;
}

Op& expand_copy(Op& copy) {
  const auto middle = copy.operands.begin() + std::ssize(copy.operands) / 2;
  Cursor at = Cursor::before(copy);
  Values stored(copy.operands.begin(), middle);
  stored.push_back(at.value(OpCode::load, {middle, copy.operands.end()},
                            Type::tile((*middle)->type.dtype, copy.attrs.integers(Attr::shape)),
                            {{Attr::padding, Padding::zero}, {Attr::latency, kStreamingLatency}}));
  Op& store = at.add(OpCode::store, stored);
  copy.erase();
  return store;
}

void expand_array_copy(Op& copy) {
  constexpr int kElements = 4096;
  constexpr int kRows = 16;
  const Type& array = source_of(copy)->type;
  Shape wide(array.rank, 1);
  wide.back() = kElements;
  Cursor at = Cursor::before(copy);
  if (array.rank == 1 || rows_of(copy) != nullptr) {
    array.rank == 1 ? copy_in_tiles(at, copy, wide) : copy_rows(at, copy, wide);
    return copy.erase();
  }
  Shape tall = wide;
  tall[array.rank - 2] = kRows;
  tall.back() = kElements / kRows;
  const Type index = Type::scalar(array.index_dtype);
  Value* rows = at.value(OpCode::extent, {source_of(copy)}, index, {{Attr::axis, array.rank - 2}});
  Op& branch = at.add(OpCode::if_, {at.value(OpCode::compare, {rows, at.constant(index, kRows / 2)},
                                             Type::scalar(DType::bool_))});
  for (const Shape& tile : {tall, wide}) {
    Cursor inside = Cursor::at_end(branch.add_region(), at.location());
    copy_in_tiles(inside, copy, tile);
    inside.add(OpCode::yield);
  }
  copy.erase();
}

}  // namespace tilewire::passes
