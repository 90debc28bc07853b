#include <cmath>

#include "ir/builder/fail.h"
#include "ir/builder/folding.h"
#include "ir/builder/operations.h"

namespace tilewire::ir::build {
namespace {

bool is_logical(OpCode code) {
  return code == OpCode::bit_and || code == OpCode::bit_or || code == OpCode::bit_xor;
}

void require_arithmetic(const Operand& x) {
  require_tile(x, "an operand");
  if (is_restricted_float(x.dtype())) {
    fail_type("{} has no arithmetic; convert it with astype() first", name(x.dtype()));
  }
}

void check_bit_operands(OpCode code, const Operand& x, const Operand& y) {
  if (code == OpCode::shl || code == OpCode::shr) {
    if (!is_integer(x.dtype()) || !is_integer(y.dtype())) {
      fail_type("A shift needs integers, but got {} and {}", name(x.dtype()), name(y.dtype()));
    }
  } else if (is_logical(code)) {
    if (is_float(x.dtype()) || is_float(y.dtype())) {
      fail_type("A bitwise operation needs integers or booleans, but got {} and {}",
                name(x.dtype()), name(y.dtype()));
    }
    if (!x.loose && !y.loose && x.dtype() != y.dtype()) {
      fail_type("A bitwise operation needs one dtype, but got {} and {}; convert with astype()",
                name(x.dtype()), name(y.dtype()));
    }
  }
}

/// Broadcasts operands that already have their dtypes.
Operand emit_elementwise(Builder& builder, OpCode code, Operands operands, DType dtype,
                         Attributes attrs = {}) {
  Shape shape;
  for (const Operand& operand : operands) shape = broadcast_shapes(shape, operand.shape());
  for (Operand& operand : operands) operand = stretch(builder, operand, shape, "an operand");
  return builder.emit(code, operands, Type::tile(dtype, shape), std::move(attrs));
}

Operand integer_power(Builder& builder, Operand base, const Operand& exponent) {
  if (!exponent.constant || *exponent.integer() < 0) {
    fail_type("An integer's exponent must be a constant, 0 or more; convert the base to a float");
  }
  Operand result = builder.splat(Operand::strict(base.dtype(), Integer{1}), base.shape());
  for (Integer rest = *exponent.integer(); rest != 0; rest >>= 1) {
    if ((rest & 1) != 0) result = binary(builder, OpCode::mul, result, base);
    if (rest > 1) base = binary(builder, OpCode::mul, base, base);
  }
  return result;
}

bool fits_int32(DType dtype) {
  return dtype == DType::int32 || (is_integer(dtype) && bit_width(dtype) < 32);
}

Operand fold_unary(OpCode code, const Operand& x) {
  Number result;
  if (const auto whole = x.integer()) {
    if (code == OpCode::bit_not) {
      result = x.dtype() == DType::bool_ ? 1 - *whole : ~*whole;
    } else {
      result = code == OpCode::neg || *whole < 0 ? -*whole : *whole;
    }
    if (code == OpCode::neg && !x.loose && !fits(-*whole, x.dtype())) {
      fail_value("The negation of the constant {} overflows {}; wrapping_sub(0, x) wraps",
                 describe(*whole), name(x.dtype()));
    }
  } else {
    result = code == OpCode::neg ? -to_double(*x.constant) : std::abs(to_double(*x.constant));
  }
  if (!x.loose) return Operand::strict(x.dtype(), result);
  if (x.dtype() == DType::bool_) return Operand::loose_bool(to_double(result) != 0);
  return x.integer() ? Operand::loose_integer(std::get<Integer>(result))
                     : Operand::loose_float(std::get<double>(result));
}

bool converts_with(DType from, DType to, Rounding mode) {
  using enum DType;
  if (mode == Rounding::full || mode == Rounding::approx) return false;
  if (mode == Rounding::standard) return to != float8_e8m0fnu;
  if (mode == Rounding::zero) return to <= tfloat32 || to == float8_e8m0fnu;
  if (to == float64) return true;
  if (to == float8_e8m0fnu) return mode == Rounding::up;
  if (from == float8_e8m0fnu) return false;
  if (to == float16) {
    return from != float64 && from != float32 && from != tfloat32 && from != float8_e5m3fnu;
  }
  if (mode == Rounding::away) return (to == float32 || to == tfloat32) && from != float64;
  return to == float32;
}

}  // namespace

Operand positive(Builder& builder, const Operand& x) {
  require_arithmetic(x);
  if (x.dtype() != DType::bool_) return x;
  return x.loose ? Operand::loose_integer(*x.integer()) : convert(builder, x, DType::int32);
}

Operand unary(Builder& builder, OpCode code, const Operand& x, const FloatOptions& options) {
  require_arithmetic(x);
  if (code == OpCode::bit_not && is_float(x.dtype())) {
    fail_type("~ needs integers or booleans, but got {}", describe(x));
  }
  if (code == OpCode::abs && x.dtype() == DType::bool_) return x;
  if (code == OpCode::neg || code == OpCode::abs || code == OpCode::bit_not) {
    const Operand number = code == OpCode::neg ? positive(builder, x) : x;
    return number.constant ? fold_unary(code, number) : builder.emit(code, {number}, number.type);
  }
  const bool only_floats = code == OpCode::floor || code == OpCode::ceil || code == OpCode::isnan;
  if (only_floats && !is_float(x.dtype()) && !x.constant) {
    fail_type("{} needs floats, but got {}", info(code).name, describe(x));
  }
  if (only_floats && x.constant) {
    const double value = to_double(*x.constant);
    if (code == OpCode::isnan) return Operand::loose_bool(std::isnan(value));
    if (x.integer()) return x;
    Operand whole = x;
    whole.constant = code == OpCode::floor ? std::floor(value) : std::ceil(value);
    return whole;
  }
  const DType dtype = is_float(x.dtype()) ? x.dtype() : DType::float32;
  return emit_elementwise(builder, code, {convert(builder, x, dtype)},
                          code == OpCode::isnan ? DType::bool_ : dtype,
                          float_attributes(code, dtype, options));
}

Operand binary(Builder& builder, OpCode code, const Operand& x, const Operand& y,
               const FloatOptions& options) {
  require_arithmetic(x);
  require_arithmetic(y);
  check_bit_operands(code, x, y);
  const bool plain = !options.rounding && !options.flush_to_zero;
  if (x.loose && y.loose && plain) return fold_loose(code, x, y, options.propagate_nan);

  DType dtype = promote(x, y);
  if ((code == OpCode::div || code == OpCode::atan2) && !is_float(dtype)) dtype = DType::float32;
  if (dtype == DType::bool_ && !is_logical(code)) {
    fail_type("Booleans have no {}; convert one of them to an integer", info(code).name);
  }
  Attributes attrs = float_attributes(code, dtype, options);
  const Operand left = convert_exactly(builder, x, dtype);
  if (code == OpCode::pow && y.constant && to_double(*y.constant) == 2) {
    return binary(builder, OpCode::mul, left, left);
  }
  if (code == OpCode::pow && is_float(dtype) && fits_int32(y.dtype()) &&
      !(x.constant && y.constant)) {
    return emit_elementwise(builder, OpCode::powi, {left, convert(builder, y, DType::int32)},
                            dtype);
  }
  const Operand right = convert_exactly(builder, y, dtype);
  if (is_float(dtype) && (code == OpCode::floordiv || code == OpCode::ceildiv)) {
    return unary(builder, code == OpCode::floordiv ? OpCode::floor : OpCode::ceil,
                 binary(builder, OpCode::div, left, right));
  }
  if (plain) {
    if (auto folded = fold_strict(code, left, right, options.propagate_nan)) return *folded;
  }
  if (code == OpCode::pow && !is_float(dtype)) return integer_power(builder, left, right);
  return emit_elementwise(builder, code, {left, right}, dtype, std::move(attrs));
}

Operand wrapping(Builder& builder, OpCode code, const Operand& x, const Operand& y) {
  const DType dtype = (x.loose ? y : x).dtype();
  const auto suits = [&](const Operand& operand) {
    return operand.type.is_tile() && is_integer(operand.dtype()) &&
           (operand.loose || operand.dtype() == dtype);
  };
  if (!suits(x) || !suits(y)) {
    fail_type("wrapping_{}() needs integers of one dtype, but got {} and {}", info(code).name,
              describe(x), describe(y));
  }
  if (x.loose && y.loose) {
    fail_type("wrapping_{}() needs a width: give one operand a dtype, as in ct.int32(1)",
              info(code).name);
  }
  const Operands operands{convert(builder, x, dtype), convert(builder, y, dtype)};
  if (x.constant && y.constant) return fold_wrapping(code, operands[0], operands[1]);
  return emit_elementwise(builder, code, operands, dtype);
}

Operand compare(Builder& builder, Compare how, const Operand& x, const Operand& y) {
  if (x.loose && y.loose)
    return Operand::loose_bool(fold_comparison(how, *x.constant, *y.constant));
  const DType dtype = promote(x, y);
  Operands operands{convert_exactly(builder, x, dtype), convert_exactly(builder, y, dtype)};
  if (x.constant && y.constant) {
    const bool holds = fold_comparison(how, *operands[0].constant, *operands[1].constant);
    return Operand::strict(DType::bool_, Integer{holds});
  }
  if (is_restricted_float(dtype)) {
    for (Operand& operand : operands) operand = convert(builder, operand, DType::float32);
  }
  return emit_elementwise(builder, OpCode::compare, operands, DType::bool_, {{Attr::compare, how}});
}

Operand where(Builder& builder, const Operand& condition, const Operand& x, const Operand& y) {
  const DType dtype = promote(x, y);
  return emit_elementwise(builder, OpCode::select,
                          {convert(builder, condition, DType::bool_),
                           convert_exactly(builder, x, dtype), convert_exactly(builder, y, dtype)},
                          dtype);
}

Operand astype(Builder& builder, const Operand& x, DType dtype, std::optional<Rounding> rounding) {
  require_tile(x, "the value to convert");
  const DType from = x.dtype();
  if (rounding && !(is_float(from) && is_float(dtype))) {
    fail_type("A rounding mode is for conversions between floats, not from {} to {}", name(from),
              name(dtype));
  }
  if (x.constant && is_float(from) && is_integer(dtype)) {
    const double value = to_double(*x.constant);
    if (!(std::abs(value) < 0x1p64) || !fits(static_cast<Integer>(value), dtype)) {
      fail_value("The constant {} does not fit {}", value, name(dtype));
    }
  }
  if (!rounding && (x.constant || !is_float(from) || !is_float(dtype))) {
    return convert(builder, x, dtype);
  }
  const Rounding mode = rounding.value_or(Rounding::standard);
  if (from == dtype && !x.loose) return x;
  if (!converts_with(from, dtype, mode)) {
    fail_type("{} cannot be converted to {} with {}{}", name(from), name(dtype), describe(mode),
              dtype == DType::float8_e8m0fnu ? "; pass RoundingMode.RZ or RP" : "");
  }
  Operand source = x.loose ? convert(builder, x, DType::float64) : x;
  if (source.dtype() == dtype) return source;
  return builder.emit(OpCode::convert, {source}, x.type.with_dtype(dtype),
                      {{Attr::rounding, mode}});
}

Operand bitcast(Builder& builder, const Operand& x, DType dtype) {
  require_tile(x, "the value to reinterpret");
  if (x.dtype() == DType::bool_ || dtype == DType::bool_) {
    fail_type("bool_ has no bits to reinterpret; use astype()");
  }
  if (bit_width(x.dtype()) != bit_width(dtype)) {
    fail_type("Cannot reinterpret the {} bits of {} as the {} bits of {}", bit_width(x.dtype()),
              name(x.dtype()), bit_width(dtype), name(dtype));
  }
  if (x.dtype() == dtype) return convert(builder, x, dtype);
  return builder.emit(OpCode::bitcast, {x}, x.type.with_dtype(dtype));
}

Operand assume_divisible_by(Builder& builder, const Operand& x, std::int64_t divisor) {
  require_integer_scalar(x, "the value");
  if (divisor <= 0) fail_type("The divisor must be positive, but is {}", divisor);
  if (!x.constant) return builder.emit(OpCode::assume, {x}, x.type, {{Attr::divisor, divisor}});
  if (*x.integer() % divisor != 0) {
    fail_type("The constant {} is not divisible by {}", describe(*x.integer()), divisor);
  }
  return x;
}

}  // namespace tilewire::ir::build
