#include "ir/builder/operand.h"

#include <bit>
#include <cmath>

#include "ir/builder/fail.h"
#include "support/float_formats.h"

namespace tilewire::ir::build {
namespace {

Operand make_constant(DType dtype, Number value, bool loose) {
  Operand operand;
  operand.type = Type::scalar(dtype);
  operand.constant = value;
  operand.loose = loose;
  return operand;
}

Integer wrap(Integer value, DType dtype) {
  const Integer modulus = Integer{1} << bit_width(dtype);
  const Integer low = value & (modulus - 1);
  return fits(low, dtype) ? low : low - modulus;
}

Integer truncate(double value, DType dtype) {
  if (!(std::abs(value) < 0x1p126)) fail_value("{} cannot be converted to {}", value, name(dtype));
  return static_cast<Integer>(value);
}

double round_into(const Number& number, DType dtype) {
  double value = to_double(number);
  if (const auto* whole = std::get_if<Integer>(&number); whole && dtype != DType::float64) {
    value = integer_for_narrowing(static_cast<std::uint64_t>(*whole < 0 ? -*whole : *whole),
                                  *whole < 0);
  }
  if (value < 0 && (dtype == DType::float8_e8m0fnu || dtype == DType::float8_e5m3fnu)) {
    fail_value("{} has no sign, so it cannot hold {}", name(dtype), value);
  }
  return round_float(value, dtype);
}

std::string describe(const StaticAxes& axes) {
  return join(axes, ",", [](const auto& axis) { return axis ? format("{}", *axis) : "?"; });
}

}  // namespace

Operand Operand::loose_bool(bool value) {
  return make_constant(DType::bool_, Integer{value}, true);
}

Operand Operand::loose_integer(Integer value) {
  for (const DType dtype : {DType::int32, DType::int64, DType::uint64}) {
    if (fits(value, dtype)) return make_constant(dtype, value, true);
  }
  fail_value("The constant {} does not fit any integer dtype", describe(value));
}

Operand Operand::loose_float(double value) { return make_constant(DType::float32, value, true); }

Operand Operand::strict(DType dtype, const Number& value) {
  if (is_float(dtype)) return make_constant(dtype, round_into(value, dtype), false);
  if (dtype == DType::bool_) return make_constant(dtype, Integer{to_double(value) != 0}, false);
  const auto* real = std::get_if<double>(&value);
  const Integer whole = real ? truncate(*real, dtype) : std::get<Integer>(value);
  return make_constant(dtype, wrap(whole, dtype), false);
}

int Operand::rank() const { return type.is_tile() ? static_cast<int>(shape().size()) : type.rank; }

std::optional<Integer> Operand::integer() const {
  if (!constant || is_float(dtype())) return std::nullopt;
  return std::get<Integer>(*constant);
}

bool same_type(const Operand& x, const Operand& y) {
  return x.type == y.type && x.static_shape == y.static_shape &&
         x.static_strides == y.static_strides;
}

Operand with_common_axes(Operand x, const Operand& y) {
  for (std::size_t axis = 0; axis < x.static_shape.size(); ++axis) {
    if (x.static_shape[axis] != y.static_shape.at(axis)) x.static_shape[axis].reset();
    if (x.static_strides[axis] != y.static_strides.at(axis)) x.static_strides[axis].reset();
  }
  return x;
}

bool same_value(const Operand& x, const Operand& y) {
  if (!x.constant || !y.constant) return x.value == y.value;
  if (x.dtype() != y.dtype()) return false;
  if (!is_float(x.dtype())) return x.integer() == y.integer();
  return std::bit_cast<std::uint64_t>(to_double(*x.constant)) ==
         std::bit_cast<std::uint64_t>(to_double(*y.constant));
}

double to_double(const Number& number) {
  return std::visit([](auto value) { return static_cast<double>(value); }, number);
}

bool fits(Integer value, DType dtype) {
  if (dtype == DType::bool_) return value == 0 || value == 1;
  const Integer count = Integer{1} << bit_width(dtype);
  const Integer least = is_signed_integer(dtype) ? -count / 2 : 0;
  return value >= least && value < least + count;
}

std::string describe(const Operand& operand) {
  const std::string_view dtype = name(operand.dtype());
  if (operand.type.is_tile()) return format("Tile[{},({})]", dtype, join(operand.shape(), ","));
  if (operand.type.is_team()) return format("Team[{}]", operand.type.members);
  const std::string array =
      format("Array[{},({}):({}){}]", dtype, describe(operand.static_shape),
             describe(operand.static_strides),
             operand.type.index_dtype == DType::int64 ? ",indexed with int64" : "");
  return operand.type.is_array() ? array : format("List[{}]", array);
}

std::string describe(const Shape& shape) {
  return format("({}{})", join(shape), shape.size() == 1 ? "," : "");
}

std::string describe(Integer value) { return format("{}", value); }

}  // namespace tilewire::ir::build
