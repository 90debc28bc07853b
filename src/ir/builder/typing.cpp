#include "ir/builder/typing.h"

#include <algorithm>
#include <array>
#include <bit>

#include "ir/builder/fail.h"

namespace tilewire::ir::build {
namespace {

enum class Category : std::uint8_t { boolean, integer, real };

Category category(DType dtype) {
  if (is_float(dtype)) return Category::real;
  return is_integer(dtype) ? Category::integer : Category::boolean;
}

std::optional<DType> promote_strict(DType x, DType y) {
  if (x == y) return x;
  if (is_restricted_float(x) || is_restricted_float(y)) return std::nullopt;
  if (category(x) != category(y)) return category(x) > category(y) ? x : y;
  if (is_signed_integer(x) != is_signed_integer(y) || bit_width(x) == bit_width(y)) {
    return std::nullopt;
  }
  return bit_width(x) > bit_width(y) ? x : y;
}

bool takes_rounding(OpCode code, Rounding mode) {
  if (code == OpCode::exp || code == OpCode::tanh) {
    return mode == Rounding::full || mode == Rounding::approx;
  }
  if (mode == Rounding::full) return code == OpCode::div;
  if (mode == Rounding::approx) return code == OpCode::div || code == OpCode::sqrt;
  return mode != Rounding::away && std::ranges::count(info(code).attributes, Attr::rounding) != 0;
}

}  // namespace

void check_shape(const Shape& shape) {
  int bits = 0;
  for (const std::int64_t extent : shape) {
    if (extent <= 0 || !std::has_single_bit(static_cast<std::uint64_t>(extent))) {
      fail_type("A tile's extents must be powers of two, but {} has {}", describe(shape), extent);
    }
    bits += std::countr_zero(static_cast<std::uint64_t>(extent));
  }
  if (std::ssize(shape) > kMaxRank) {
    fail(ErrorKind::unsupported, "A tile has {} axes; the limit is {}", shape.size(), kMaxRank);
  }
  if (bits > std::countr_zero(static_cast<std::uint64_t>(kMaxTileElements))) {
    fail(ErrorKind::unsupported, "A tile of shape {} is over the limit of {} elements",
         describe(shape), kMaxTileElements);
  }
}

int normalise_axis(std::int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) fail_type("There is no axis {} among {} axes", axis, rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

std::vector<std::int64_t> permutation(const std::vector<std::int64_t>& axes, int rank) {
  if (std::ssize(axes) != rank) {
    fail_type("The axis order {} must have one entry for each of {} axes", describe(axes), rank);
  }
  std::vector<std::int64_t> normal;
  for (const std::int64_t axis : axes) {
    normal.push_back(normalise_axis(axis, rank));
    if (std::ranges::count(normal, normal.back()) > 1) {
      fail_type("The axis order {} names axis {} twice", describe(axes), normal.back());
    }
  }
  return normal;
}

void require_tile(const Operand& x, std::string_view role) {
  if (!x.type.is_tile()) fail_type("Expected a tile as {}, but got {}", role, describe(x));
}

void require_array(const Operand& x) {
  if (!x.type.is_array()) fail_type("Expected an array, but got {}", describe(x));
}

void require_integer_scalar(const Operand& x, std::string_view role) {
  if (!x.type.is_scalar() || !is_integer(x.dtype())) {
    fail_type("Expected an integer scalar as {}, but got {}", role, describe(x));
  }
}

DType promote(const Operand& x, const Operand& y) {
  require_tile(x, "the first operand");
  require_tile(y, "the second operand");
  if (x.loose != y.loose) {
    const DType loose = (x.loose ? x : y).dtype();
    const DType strict = (x.loose ? y : x).dtype();
    return category(loose) > category(strict) ? loose : strict;
  }
  if (const auto dtype = promote_strict(x.dtype(), y.dtype())) return *dtype;
  fail_type("{} and {} have no common dtype; convert one of them with astype()", name(x.dtype()),
            name(y.dtype()));
}

Shape broadcast_shapes(const Shape& x, const Shape& y) {
  Shape shape = x.size() > y.size() ? x : y;
  const Shape& shorter = x.size() > y.size() ? y : x;
  auto extent = shape.end() - std::ssize(shorter);
  for (const std::int64_t other : shorter) {
    if (*extent != other && *extent != 1 && other != 1) {
      fail_type("The shapes {} and {} do not broadcast together", describe(x), describe(y));
    }
    *extent = std::max(*extent, other);
    ++extent;
  }
  return shape;
}

Operand convert(Builder& builder, const Operand& x, DType dtype) {
  require_tile(x, "the value to convert");
  if (x.constant) return Operand::strict(dtype, *x.constant);
  if (x.dtype() == dtype) return x;
  return builder.emit(OpCode::convert, {x}, x.type.with_dtype(dtype));
}

Operand convert_exactly(Builder& builder, const Operand& x, DType dtype) {
  if (x.loose && x.integer() && !is_float(dtype) && !fits(*x.integer(), dtype)) {
    fail_value("The constant {} does not fit {}", describe(*x.integer()), name(dtype));
  }
  return convert(builder, x, dtype);
}

Operand cast_implicitly(Builder& builder, const Operand& x, DType dtype, std::string_view role) {
  require_tile(x, role);
  const bool allowed =
      x.loose ? category(x.dtype()) <= category(dtype) || (x.integer() && fits(*x.integer(), dtype))
              : promote_strict(x.dtype(), dtype) == dtype;
  if (!allowed) {
    fail_type("Cannot cast {} from {} to {} implicitly; convert it with astype()", role,
              name(x.dtype()), name(dtype));
  }
  return convert_exactly(builder, x, dtype);
}

Operand with_shape(Builder& builder, const Operand& x, const Shape& shape) {
  if (x.shape() == shape) return x;
  if (x.constant) return builder.splat(x, shape);
  return builder.emit(OpCode::reshape, {x}, Type::tile(x.dtype(), shape));
}

Operand stretch(Builder& builder, const Operand& x, const Shape& shape, std::string_view role) {
  require_tile(x, role);
  if (x.constant) return builder.splat(x, shape);
  Shape padded = x.shape();
  if (padded.size() < shape.size()) padded.insert(padded.begin(), shape.size() - padded.size(), 1);
  const auto stretches = [](std::int64_t from, std::int64_t to) { return from == to || from == 1; };
  if (!std::ranges::equal(padded, shape, stretches)) {
    fail_type("Cannot broadcast {} from shape {} to {}", role, describe(x.shape()),
              describe(shape));
  }
  Operand aligned = with_shape(builder, x, padded);
  if (padded == shape) return aligned;
  return builder.emit(OpCode::broadcast, {aligned}, Type::tile(x.dtype(), shape));
}

Operand truth(Builder& builder, const Operand& x) {
  if (!x.type.is_tile() || x.type.size() != 1) {
    fail_type("A condition must be a scalar, but got {}; where() chooses element by element",
              describe(x));
  }
  if (x.constant) return Operand::loose_bool(to_double(*x.constant) != 0);
  return convert(builder, with_shape(builder, x, {}), DType::bool_);
}

Operand index_scalar(Builder& builder, const Operand& x, DType dtype, std::string_view role) {
  if (!x.type.is_scalar() || !is_signed_integer(x.dtype())) {
    fail_type("Expected a signed integer scalar as {}, but got {}", role, describe(x));
  }
  return convert_exactly(builder, x, dtype);
}

std::string_view describe(Rounding rounding) {
  static constexpr std::array kNames{"RoundingMode.RN",    "RoundingMode.RZ", "RoundingMode.RM",
                                     "RoundingMode.RP",    "RoundingMode.RA", "RoundingMode.FULL",
                                     "RoundingMode.APPROX"};
  return kNames.at(static_cast<std::size_t>(rounding));
}

Attributes float_attributes(OpCode code, DType dtype, const FloatOptions& options) {
  Attributes attrs;
  if (const auto mode = options.rounding) {
    if (!is_float(dtype)) fail_type("A rounding mode needs floats, but got {}", name(dtype));
    if (!takes_rounding(code, *mode)) {
      fail_type("{} does not apply to {}", describe(*mode), info(code).name);
    }
    if ((mode == Rounding::full || mode == Rounding::approx) && dtype != DType::float32) {
      fail_type("{} needs float32, but got {}", describe(*mode), name(dtype));
    }
    if (mode != Rounding::full || code == OpCode::div) attrs.set({Attr::rounding, *mode});
  }
  if (options.flush_to_zero && dtype != DType::float32) {
    fail_type("flush_to_zero needs float32, but got {}", name(dtype));
  }
  attrs.set({Attr::flush_to_zero, options.flush_to_zero});
  attrs.set({Attr::propagate_nan, options.propagate_nan && is_float(dtype)});
  return attrs;
}

}  // namespace tilewire::ir::build
