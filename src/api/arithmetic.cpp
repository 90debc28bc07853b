// What a kernel computes from tiles alone.

#include "api/trace.h"
#include "tilewire/language.h"

namespace tilewire {
namespace {

namespace build = ir::build;
using api::apply;
using api::Trace;
using ir::Compare;
using ir::OpCode;

Tile unary(OpCode code, const TileLike& x) {
  return apply(x.line, build::unary, code, x, build::FloatOptions{});
}

Tile binary(OpCode code, const TileLike& x, const TileLike& y) {
  return apply(x.line, build::binary, code, x, y, build::FloatOptions{});
}

Tile compare(Compare how, const TileLike& x, const TileLike& y) {
  return apply(x.line, build::compare, how, x, y);
}

Tile reduce(OpCode code, const TileLike& x, std::optional<int> axis, bool keepdims) {
  const auto axes = axis ? std::optional(build::Axes{*axis}) : std::nullopt;
  return apply(x.line, build::reduce, code, x, axes, keepdims, build::FloatOptions{});
}

}  // namespace

DType Tile::dtype(Line line) const {
  Trace::at(line);
  return api::operand_of(*this).dtype();
}

Shape Tile::shape(Line line) const {
  Trace::at(line);
  return api::operand_of(*this).shape();
}

Tile Tile::astype(DType dtype, Line line) const {
  return apply(line, build::astype, *this, dtype, std::nullopt);
}
Tile Tile::bitcast(DType dtype, Line line) const {
  return apply(line, build::bitcast, *this, dtype);
}
Tile Tile::reshape(const Shape& shape, Line line) const {
  return apply(line, build::reshape, *this, shape);
}
Tile Tile::broadcast_to(const Shape& shape, Line line) const {
  return apply(line, build::broadcast_to, *this, shape);
}
Tile Tile::expand_dims(int axis, Line line) const {
  return apply(line, build::expand_dims, *this, axis);
}
Tile Tile::permute(const Shape& axes, Line line) const {
  return apply(line, build::permute, *this, axes);
}
Tile Tile::transpose(int axis0, int axis1, Line line) const {
  return apply(line, build::transpose, *this, axis0, axis1);
}

Tile full(const Shape& shape, const TileLike& value, DType dtype) {
  return apply(value.line, build::full, shape, value, dtype);
}
Tile zeros(const Shape& shape, DType dtype, Line line) { return full(shape, {0, line}, dtype); }
Tile arange(std::int64_t size, DType dtype, Line line) {
  return apply(line, build::arange, size, dtype, Tile(0), Tile(1));
}
Tile cat(const TileLike& x, const TileLike& y, int axis) {
  return apply(x.line, build::cat, Index{x, y}, axis);
}
Tile extract(const TileLike& x, const Index& index, const Shape& shape) {
  return apply(x.line, build::extract, x, index, shape);
}

Tile operator/(const TileLike& x, const TileLike& y) {
  const bool has_float = is_float(x.tile.dtype(x.line)) || is_float(y.tile.dtype(x.line));
  return binary(has_float ? OpCode::div : OpCode::floordiv, x, y);
}

Tile operator+(const TileLike& x, const TileLike& y) { return binary(OpCode::add, x, y); }
Tile operator-(const TileLike& x, const TileLike& y) { return binary(OpCode::sub, x, y); }
Tile operator*(const TileLike& x, const TileLike& y) { return binary(OpCode::mul, x, y); }
Tile operator%(const TileLike& x, const TileLike& y) { return binary(OpCode::mod, x, y); }
Tile operator&(const TileLike& x, const TileLike& y) { return binary(OpCode::bit_and, x, y); }
Tile operator|(const TileLike& x, const TileLike& y) { return binary(OpCode::bit_or, x, y); }
Tile operator^(const TileLike& x, const TileLike& y) { return binary(OpCode::bit_xor, x, y); }
Tile operator<<(const TileLike& x, const TileLike& y) { return binary(OpCode::shl, x, y); }
Tile operator>>(const TileLike& x, const TileLike& y) { return binary(OpCode::shr, x, y); }
Tile operator==(const TileLike& x, const TileLike& y) { return compare(Compare::eq, x, y); }
Tile operator!=(const TileLike& x, const TileLike& y) { return compare(Compare::ne, x, y); }
Tile operator<(const TileLike& x, const TileLike& y) { return compare(Compare::lt, x, y); }
Tile operator<=(const TileLike& x, const TileLike& y) { return compare(Compare::le, x, y); }
Tile operator>(const TileLike& x, const TileLike& y) { return compare(Compare::gt, x, y); }
Tile operator>=(const TileLike& x, const TileLike& y) { return compare(Compare::ge, x, y); }
Tile operator-(const TileLike& x) { return unary(OpCode::neg, x); }
Tile operator~(const TileLike& x) { return unary(OpCode::bit_not, x); }
Tile operator!(const TileLike& x) { return compare(Compare::eq, x, false); }

Tile abs(const TileLike& x) { return unary(OpCode::abs, x); }
Tile ceil(const TileLike& x) { return unary(OpCode::ceil, x); }
Tile cos(const TileLike& x) { return unary(OpCode::cos, x); }
Tile cosh(const TileLike& x) { return unary(OpCode::cosh, x); }
Tile exp(const TileLike& x) { return unary(OpCode::exp, x); }
Tile exp2(const TileLike& x) { return unary(OpCode::exp2, x); }
Tile floor(const TileLike& x) { return unary(OpCode::floor, x); }
Tile isnan(const TileLike& x) { return unary(OpCode::isnan, x); }
Tile log(const TileLike& x) { return unary(OpCode::log, x); }
Tile log2(const TileLike& x) { return unary(OpCode::log2, x); }
Tile rsqrt(const TileLike& x) { return unary(OpCode::rsqrt, x); }
Tile sin(const TileLike& x) { return unary(OpCode::sin, x); }
Tile sinh(const TileLike& x) { return unary(OpCode::sinh, x); }
Tile sqrt(const TileLike& x) { return unary(OpCode::sqrt, x); }
Tile tan(const TileLike& x) { return unary(OpCode::tan, x); }
Tile tanh(const TileLike& x) { return unary(OpCode::tanh, x); }

Tile atan2(const TileLike& x, const TileLike& y) { return binary(OpCode::atan2, x, y); }
Tile cdiv(const TileLike& x, const TileLike& y) { return binary(OpCode::ceildiv, x, y); }
Tile maximum(const TileLike& x, const TileLike& y) { return binary(OpCode::max, x, y); }
Tile minimum(const TileLike& x, const TileLike& y) { return binary(OpCode::min, x, y); }
Tile pow(const TileLike& x, const TileLike& y) { return binary(OpCode::pow, x, y); }
Tile truediv(const TileLike& x, const TileLike& y) { return binary(OpCode::div, x, y); }
Tile where(const TileLike& condition, const TileLike& x, const TileLike& y) {
  return apply(condition.line, build::where, condition, x, y);
}

Tile sum(const TileLike& x, std::optional<int> axis, bool keepdims) {
  return reduce(OpCode::add, x, axis, keepdims);
}
Tile prod(const TileLike& x, std::optional<int> axis, bool keepdims) {
  return reduce(OpCode::mul, x, axis, keepdims);
}
Tile max(const TileLike& x, std::optional<int> axis, bool keepdims) {
  return reduce(OpCode::max, x, axis, keepdims);
}
Tile min(const TileLike& x, std::optional<int> axis, bool keepdims) {
  return reduce(OpCode::min, x, axis, keepdims);
}
Tile argmax(const TileLike& x, std::optional<int> axis, bool keepdims) {
  return apply(x.line, build::arg_reduce, OpCode::max, x, axis, keepdims, false);
}
Tile argmin(const TileLike& x, std::optional<int> axis, bool keepdims) {
  return apply(x.line, build::arg_reduce, OpCode::min, x, axis, keepdims, false);
}
Tile cumsum(const TileLike& x, int axis, bool reverse) {
  return apply(x.line, build::scan, OpCode::add, x, axis, reverse, build::FloatOptions{});
}
Tile cumprod(const TileLike& x, int axis, bool reverse) {
  return apply(x.line, build::scan, OpCode::mul, x, axis, reverse, build::FloatOptions{});
}

Tile mma(const TileLike& x, const TileLike& y, const TileLike& acc, bool fast_accumulate) {
  return apply(x.line, build::mma, x, y, acc, fast_accumulate);
}
Tile matmul(const TileLike& x, const TileLike& y) { return apply(x.line, build::matmul, x, y); }

}  // namespace tilewire
