#include "cuda/analysis/element_bits.h"
#include "cuda/lower/passes.h"
#include "cuda/lower/rewriting.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

DType unsigned_with(int bytes) {
  return static_cast<DType>(static_cast<int>(DType::uint8) + log2_of(bytes));
}

/// Builds the replacement of one operation in front of it.
class Expander {
 public:
  explicit Expander(Op& op) : op_(op), at_(Cursor::before(op)), result_(op.result()->type) {}

  Value* cat() {
    const Shape& shape = op_.operands[0]->type.shape;
    const auto axis = op_.attrs.get(Attr::axis);
    const std::int64_t inner = element_count(Shape(shape.begin() + axis, shape.end()));
    const Shape one{element_count(shape) / inner, 1, inner};
    const Shape both{one[0], 2, inner};
    Value* first = equals(masked_iota(both, inner), 0);
    return reshape(
        select(first, stretch(op_.operands[0], one, both), stretch(op_.operands[1], one, both)),
        result_.shape);
  }

  Value* insert() {
    const Shape& part = op_.operands.back()->type.shape;
    const auto [one, all] = split_axes(result_.shape, part);
    Value* repeated = reshape(stretch(op_.operands.back(), one, all), result_.shape);
    return select(in_part(result_.shape, part), repeated, op_.operands[0]);
  }

  Value* extract() {
    const Shape& whole = op_.operands[0]->type.shape;
    const auto [one, all] = split_axes(whole, result_.shape);
    Value* bits = as_bits(op_.operands[0]);
    Value* kept =
        reshape(select(in_part(whole, result_.shape), bits, at_.constant(bits->type, 0)), all);
    for (std::size_t axis = all.size(); axis-- > 0;) {
      if (one[axis] != all[axis]) kept = merge(kept, axis);
    }
    return from_bits(reshape(kept, result_.shape));
  }

  Value* repack() {
    const int from = bit_width(op_.operands[0]->type.dtype);
    const int to = bit_width(result_.dtype);
    Value* bits = as_bits(op_.operands[0]);
    if (from == to) return from_bits(bits);
    const DType wide = unsigned_with(std::max(from, to) / 8);
    const int narrow = std::min(from, to);
    const Shape shape{std::min(bits->type.size(), result_.size()), std::max(from, to) / narrow};
    Value* position = convert(masked_iota(shape, shape[1] - 1), wide);
    Value* shift = binary(OpCode::mul, position, at_.constant(position->type, narrow));
    if (from < to) {
      return from_bits(merge(binary(OpCode::shl, convert(reshape(bits, shape), wide), shift), 1));
    }
    Value* pieces = binary(OpCode::shr, stretch(bits, {shape[0], 1}, shape), shift);
    pieces =
        binary(OpCode::bit_and, pieces, at_.constant(pieces->type, (std::int64_t{1} << to) - 1));
    return from_bits(
        reshape(convert(pieces, unsigned_with(byte_width(result_.dtype))), result_.shape));
  }

 private:
  /// Each axis of `whole` as two, the part's index and the place in it: for one part, and for all.
  static std::pair<Shape, Shape> split_axes(const Shape& whole, const Shape& part) {
    Shape one;
    Shape all;
    for (std::size_t axis = 0; axis < whole.size(); ++axis) {
      if (whole[axis] > part[axis]) {
        one.push_back(1);
        all.push_back(whole[axis] / part[axis]);
      }
      if (part[axis] > 1) {
        one.push_back(part[axis]);
        all.push_back(part[axis]);
      }
    }
    return {one, all};
  }

  /// Which elements of `whole` lie in the part that the operation's indices name.
  Value* in_part(const Shape& whole, const Shape& part) {
    const Type scalar = Type::scalar(DType::int32);
    Value* wanted = at_.constant(scalar, 0);
    std::uint32_t mask = 0;
    for (std::size_t axis = 0; axis < whole.size(); ++axis) {
      const LinearMap bits = entries(axis_bits(whole, axis), log2_of(part[axis]));
      if (bits.empty()) continue;
      Value* placed = binary(OpCode::mul, op_.operands[1 + axis], at_.constant(scalar, bits[0]));
      wanted = binary(OpCode::bit_or, wanted,
                      binary(OpCode::bit_and, placed, at_.constant(scalar, reach(bits))));
      mask |= reach(bits);
    }
    return equals(binary(OpCode::bit_xor, masked_iota(whole, mask),
                         stretch(wanted, Shape(whole.size(), 1), whole)),
                  0);
  }

  Value* masked_iota(const Shape& shape, std::int64_t mask) {
    const Type type = Type::tile(DType::int32, shape);
    Value* numbers = at_.value(OpCode::iota, {}, type);
    return binary(OpCode::bit_and, numbers, at_.constant(type, mask));
  }

  /// ORs along an axis.
  Value* merge(Value* x, std::size_t axis) { return reduce_along(at_, x, axis, OpCode::bit_or); }

  Value* recast(Value* x, DType dtype) {
    if (x->type.dtype == DType::bool_ || dtype == DType::bool_) return convert(x, dtype);
    return at_.value(OpCode::bitcast, {x}, x->type.with_dtype(dtype));
  }
  Value* as_bits(Value* x) { return recast(x, unsigned_with(byte_width(x->type.dtype))); }
  Value* from_bits(Value* x) { return recast(x, result_.dtype); }

  Value* convert(Value* x, DType dtype) {
    return at_.value(OpCode::convert, {x}, x->type.with_dtype(dtype));
  }
  Value* reshape(Value* x, const Shape& shape) {
    return at_.value(OpCode::reshape, {x}, Type::tile(x->type.dtype, shape));
  }
  Value* stretch(Value* x, const Shape& from, const Shape& to) {
    return at_.value(OpCode::broadcast, {reshape(x, from)}, Type::tile(x->type.dtype, to));
  }
  Value* binary(OpCode code, Value* x, Value* y) { return at_.value(code, {x, y}, x->type); }
  Value* select(Value* condition, Value* x, Value* y) {
    return at_.value(OpCode::select, {condition, x, y}, x->type);
  }
  Value* equals(Value* x, std::int64_t number) {
    return at_.value(OpCode::compare, {x, at_.constant(x->type, number)},
                     x->type.with_dtype(DType::bool_), {{Attr::compare, Compare::eq}});
  }

  Op& op_;
  Cursor at_;
  Type result_;
};

}  // namespace

void expand_rearrangements(Kernel& kernel) {
  ValueMap replacements;
  for (Op* op : all_ops(*kernel.body)) {
    Value* (Expander::*expand)() = nullptr;
    if (op->code == OpCode::cat) expand = &Expander::cat;
    if (op->code == OpCode::extract) expand = &Expander::extract;
    if (op->code == OpCode::insert) expand = &Expander::insert;
    if (op->code == OpCode::repack) expand = &Expander::repack;
    if (expand != nullptr) replacements[op->result()] = (Expander(*op).*expand)();
  }
  replace_uses(*kernel.body, replacements);
}

}  // namespace tilewire::cuda
