#include "ir/builder/folding.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "ir/builder/fail.h"

namespace tilewire::ir::build {
namespace {

constexpr int kWidestInteger = 64;

[[noreturn]] void fail_zero_divisor() { fail_value("Division of a constant by zero"); }

Integer floor_divide(Integer x, Integer y) {
  if (y == 0) fail_zero_divisor();
  return x / y - (x % y != 0 && (x < 0) != (y < 0) ? 1 : 0);
}

/// Both give nothing for a result of more than 127 bits.
std::optional<Integer> multiply(Integer x, Integer y) {
  Integer product = 0;
  if (__builtin_mul_overflow(x, y, &product)) return std::nullopt;
  return product;
}

std::optional<Integer> power(Integer base, Integer exponent) {
  if (exponent < 0) fail_value("An integer cannot be raised to a negative power");
  if (exponent == 0) return 1;
  const auto half = power(base, exponent / 2);
  const auto square = half ? multiply(*half, *half) : half;
  return square && exponent % 2 != 0 ? multiply(*square, base) : square;
}

/// The exact result, unless it is far too large for any dtype.
std::optional<Integer> fold_integers(OpCode code, Integer x, Integer y) {
  if ((code == OpCode::shl || code == OpCode::shr) && y < 0) {
    fail_value("Cannot shift by the negative count {}", describe(y));
  }
  const auto count = static_cast<int>(std::clamp<Integer>(y, 0, kWidestInteger));
  switch (code) {
    case OpCode::add: return x + y;
    case OpCode::sub: return x - y;
    case OpCode::mul: return multiply(x, y);
    case OpCode::floordiv: return floor_divide(x, y);
    case OpCode::ceildiv: return -floor_divide(-x, y);
    case OpCode::mod: return x - floor_divide(x, y) * y;
    case OpCode::pow: return power(x, y);
    case OpCode::min: return std::min(x, y);
    case OpCode::max: return std::max(x, y);
    case OpCode::bit_and: return x & y;
    case OpCode::bit_or: return x | y;
    case OpCode::bit_xor: return x ^ y;
    case OpCode::shl: return multiply(x, Integer{1} << count);
    case OpCode::shr: return x >> count;
    default: fail(ErrorKind::internal, "{} is not an operation on integers", info(code).name);
  }
}

Operand fold_in_dtype(OpCode code, Integer x, Integer y, DType dtype) {
  if ((code == OpCode::shl || code == OpCode::shr) && y >= bit_width(dtype)) {
    fail_value("A constant of {} cannot be shifted by {} bits", name(dtype), describe(y));
  }
  const auto result = fold_integers(code, x, y);
  // A shift is meant to drop the bits that leave it.
  if (!result || (code != OpCode::shl && !fits(*result, dtype))) {
    fail_value(
        "The {} of the constants {} and {} overflows {}; use a wider dtype, or "
        "wrapping_add, wrapping_sub or wrapping_mul",
        info(code).name, describe(x), describe(y), name(dtype));
  }
  return Operand::strict(dtype, *result);
}

double signed_remainder(double x, double y) {
  const double remainder = std::fmod(x, y);
  if (remainder == 0) return std::copysign(0.0, y);
  return (remainder < 0) != (y < 0) ? remainder + y : remainder;
}

double fold_reals(OpCode code, double x, double y, bool propagate_nan) {
  if (propagate_nan && std::isunordered(x, y)) return std::numeric_limits<double>::quiet_NaN();
  switch (code) {
    case OpCode::add: return x + y;
    case OpCode::sub: return x - y;
    case OpCode::mul: return x * y;
    case OpCode::div: return x / y;
    // Python's quotient agrees with its remainder: 1 // 0.1 is 9, although 1 / 0.1 rounds to 10.
    case OpCode::floordiv: return std::round((x - signed_remainder(x, y)) / y);
    case OpCode::ceildiv: return std::ceil(x / y);
    case OpCode::mod: return signed_remainder(x, y);
    case OpCode::pow: return std::pow(x, y);
    case OpCode::atan2: return std::atan2(x, y);
    case OpCode::min: return std::fmin(x, y);
    case OpCode::max: return std::fmax(x, y);
    default: fail(ErrorKind::internal, "{} is not an operation on floats", info(code).name);
  }
}

template <class T>
bool holds(Compare how, T x, T y) {
  switch (how) {
    case Compare::ge: return x >= y;
    case Compare::gt: return x > y;
    case Compare::le: return x <= y;
    case Compare::lt: return x < y;
    case Compare::eq: return x == y;
    case Compare::ne: break;
  }
  return x != y;
}

}  // namespace

Operand fold_loose(OpCode code, const Operand& x, const Operand& y, bool propagate_nan) {
  const double left = to_double(*x.constant);
  const double right = to_double(*y.constant);
  const bool divides = code == OpCode::div || code == OpCode::floordiv || code == OpCode::ceildiv ||
                       code == OpCode::mod;
  const bool inverts = code == OpCode::pow && right < 0;
  if ((divides && right == 0) || (inverts && left == 0)) fail_zero_divisor();
  if (!x.integer() || !y.integer() || code == OpCode::div || code == OpCode::atan2 || inverts) {
    return Operand::loose_float(fold_reals(code, left, right, propagate_nan));
  }
  const auto result = fold_integers(code, *x.integer(), *y.integer());
  if (!result) fail_value("The result of this constant expression does not fit any integer dtype");
  const bool stays_bool = code == OpCode::bit_and || code == OpCode::bit_or ||
                          code == OpCode::bit_xor || code == OpCode::min || code == OpCode::max;
  if (stays_bool && x.dtype() == DType::bool_ && y.dtype() == DType::bool_) {
    return Operand::loose_bool(*result != 0);
  }
  return Operand::loose_integer(*result);
}

std::optional<Operand> fold_strict(OpCode code, const Operand& x, const Operand& y,
                                   bool propagate_nan) {
  if (!x.constant || !y.constant) return std::nullopt;
  if (!is_float(x.dtype())) return fold_in_dtype(code, *x.integer(), *y.integer(), x.dtype());
  return Operand::strict(
      x.dtype(), fold_reals(code, to_double(*x.constant), to_double(*y.constant), propagate_nan));
}

Operand fold_wrapping(OpCode code, const Operand& x, const Operand& y) {
  // Only the low 64 bits count, and as int64 the product of any two is exact.
  const auto low = [](const Operand& of) { return static_cast<std::int64_t>(*of.integer()); };
  return Operand::strict(x.dtype(), *fold_integers(code, low(x), low(y)));
}

bool fold_comparison(Compare how, const Number& x, const Number& y) {
  if (std::holds_alternative<Integer>(x) && std::holds_alternative<Integer>(y)) {
    return holds(how, std::get<Integer>(x), std::get<Integer>(y));
  }
  return holds(how, to_double(x), to_double(y));
}

}  // namespace tilewire::ir::build
