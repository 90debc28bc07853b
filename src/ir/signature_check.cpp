#include "ir/signature_check.h"

#include <algorithm>

#include "ir/products.h"
#include "ir/signatures.h"

namespace tilewire::ir {

SignatureCheck::Types SignatureCheck::append(Types types, std::size_t count, const Type& type) {
  types.insert(types.end(), count, type);
  return types;
}

void SignatureCheck::expect(bool condition, std::string_view what) const {
  require(condition, op_, what);
}

void SignatureCheck::signature(const Types& operands, const Types& results,
                               std::size_t regions) const {
  expect(in_ == operands, "other operands");
  expect(out_ == results, "other results");
  expect(op_.regions.size() == regions, "another number of regions");
}

void SignatureCheck::in_team(Types operands, const Types& results) const {
  if (team_of(op_) != nullptr) operands.push_back(in_.back());
  signature(operands, results);
}

void SignatureCheck::region(std::size_t i, const Types& arguments, OpCode end) const {
  expect(types_of(op_.region(i).arguments) == arguments, "other region arguments");
  const OpList& ops = op_.region(i).ops;
  const bool yields = !ops.empty() && ops.back()->code == OpCode::yield;
  expect(end == OpCode::yield || !yields, "a body that ends in continue or break");
}

void SignatureCheck::product(const Types& tiles) const {
  const Type& a = tiles[0];
  const Type& b = tiles[1];
  const Type& acc = tiles[2];
  const std::size_t rank = acc.shape.size();
  expect((rank == 2 || rank == 3) && a.shape.size() == rank, "operands of rank 2 or 3");
  expect(factors_agree(a.dtype, b.dtype) &&
             std::ranges::count(accumulators_of(a.dtype), acc.dtype) > 0,
         "dtypes that multiply");
  Shape left = acc.shape;
  Shape right = acc.shape;
  left[rank - 1] = right[rank - 2] = a.shape.back();
  expect(a.shape == left && b.shape == right, "other operands");
  signature({in_[0], in_[1], acc}, {acc});
}

const Type& SignatureCheck::operand(std::size_t i, Type::Kind kind) const {
  expect(i < in_.size() && in_[i].kind == kind, "other operands");
  return in_[i];
}

Type SignatureCheck::tile(std::size_t i, DTypeTest allowed) const {
  const Type& type = operand(i, Type::Kind::tile);
  expect(allowed == nullptr || allowed(type.dtype), "another dtype");
  return type;
}

SignatureCheck::Types SignatureCheck::element(std::size_t i) const {
  return append({array(i)}, array(i).rank, Type::scalar(array(i).index_dtype));
}

SignatureCheck::Types SignatureCheck::indexed() const {
  const std::size_t rank = array().rank;
  const Type mask = tile(rank + 1).with_dtype(DType::bool_);
  Types operands{array()};
  for (std::size_t i = 1; i <= rank; ++i)
    operands.push_back(mask.with_dtype(tile(i, is_integer).dtype));
  return append(operands, 1, mask);
}

Type SignatureCheck::window(const Type& type) const {
  expect(std::ssize(type.shape) == array().rank, "a tile of the array's rank");
  return type.with_dtype(array().dtype);
}

Type SignatureCheck::result() const {
  expect(out_.size() == 1, "one result");
  return out_[0];
}

Type SignatureCheck::result_tile() const {
  expect(result().is_tile(), "a tile as its result");
  return out_[0];
}

std::size_t SignatureCheck::axis(std::size_t rank) const {
  const auto axis = op_.attrs.get<std::size_t>(Attr::axis);
  expect(axis < rank, "an axis in range");
  return axis;
}

}  // namespace tilewire::ir
