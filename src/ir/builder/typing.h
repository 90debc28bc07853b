#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "ir/builder/builder.h"

/// Promotion, conversion and broadcasting. `role` names an operand in messages, as in "the mask".
namespace tilewire::ir::build {

/// Extents must be powers of two, within the limits of type.h.
void check_shape(const Shape& shape);
/// Counts a negative axis from the end.
int normalise_axis(std::int64_t axis, int rank);
/// Normalises `axes`, which must name each of `rank` axes once.
std::vector<std::int64_t> permutation(const std::vector<std::int64_t>& axes, int rank);

void require_tile(const Operand& x, std::string_view role);
void require_array(const Operand& x);
void require_integer_scalar(const Operand& x, std::string_view role);

/// The dtype in which `x` and `y` meet.
DType promote(const Operand& x, const Operand& y);
/// The shape to which both stretch, by NumPy's rule.
Shape broadcast_shapes(const Shape& x, const Shape& y);

/// Converts without complaint, as `astype` does. The result is strict.
Operand convert(Builder& builder, const Operand& x, DType dtype);
/// `convert`, but a loose integer must fit.
Operand convert_exactly(Builder& builder, const Operand& x, DType dtype);
/// Converts only where promotion would, so that nothing is narrowed silently.
Operand cast_implicitly(Builder& builder, const Operand& x, DType dtype, std::string_view role);
/// Broadcasts `x` to exactly `shape`.
Operand stretch(Builder& builder, const Operand& x, const Shape& shape, std::string_view role);
/// `reshape` to a shape that is known to have as many elements.
Operand with_shape(Builder& builder, const Operand& x, const Shape& shape);
/// A scalar as a `bool_`.
Operand truth(Builder& builder, const Operand& x);
/// A signed integer scalar, cut to `dtype`.
Operand index_scalar(Builder& builder, const Operand& x, DType dtype, std::string_view role);

/// The options of floating-point arithmetic.
struct FloatOptions {
  std::optional<Rounding> rounding;  // `standard` is an explicit nearest-even
  bool flush_to_zero = false;
  bool propagate_nan = false;
};

/// Checks `options` for `code` on `dtype`.
Attributes float_attributes(OpCode code, DType dtype, const FloatOptions& options);
/// The user's name for a mode, as in `RoundingMode.RZ`.
std::string_view describe(Rounding rounding);

}  // namespace tilewire::ir::build
