#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ir/ir.h"

namespace tilewire::ir::build {

/// Holds every int64 and every uint64.
using Integer = __int128;
using Number = std::variant<Integer, double>;

/// For each axis of an array, the value that is compiled in, if any.
using StaticAxes = std::vector<std::optional<std::int64_t>>;

/// What the builder's operations take and give: a value of the IR, or a constant scalar that enters
/// the IR only where it is used.
///
/// A *loose* constant is a literal. It has no dtype of its own until it meets one, so
/// `int8_tile + 1` is int8. Its `type` holds the dtype that it takes when it meets none.
struct Operand {
  Type type;
  Value* value = nullptr;
  std::uint64_t builder = 0;  // the serial number of the builder that owns `value`
  std::optional<Number> constant;
  bool loose = false;
  StaticAxes static_shape;    // array, list
  StaticAxes static_strides;  // array, list

  static Operand loose_bool(bool value);
  /// Throws if no integer dtype holds it.
  static Operand loose_integer(Integer value);
  static Operand loose_float(double value);
  /// Wraps, truncates or rounds `value` into `dtype`.
  static Operand strict(DType dtype, const Number& value);

  [[nodiscard]] DType dtype() const { return type.dtype; }
  [[nodiscard]] const Shape& shape() const { return type.shape; }
  [[nodiscard]] int rank() const;
  /// The constant, if this is one of an integer dtype or `bool_`.
  [[nodiscard]] std::optional<Integer> integer() const;
};

using Operands = std::vector<Operand>;

/// Whether one variable can hold either.
bool same_type(const Operand& x, const Operand& y);
/// `x`, with only those extents and strides compiled in that `y`, of the same `type`, shares.
Operand with_common_axes(Operand x, const Operand& y);
/// Whether they are one value of the IR, or constants with the same dtype and bits.
bool same_value(const Operand& x, const Operand& y);

double to_double(const Number& number);
bool fits(Integer value, DType dtype);

/// As messages show them: `Tile[float32,(4,8)]`, `(4, 8)`, `-7`.
std::string describe(const Operand& operand);
std::string describe(const Shape& shape);
std::string describe(Integer value);

}  // namespace tilewire::ir::build
