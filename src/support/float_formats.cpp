#include "support/float_formats.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "tilewire/error.h"

namespace tilewire {
namespace {

/// A "code" is a value's bits without the sign. Codes grow with the magnitude.
struct Format {
  int exponent_bits;
  int fraction_bits;
  std::uint64_t greatest_code;  // of a finite value
  std::uint64_t nan_code;       // `greatest_code` where there is no NaN
  bool has_infinity;            // whose code is `greatest_code + 1`
  bool has_sign = true;
  bool has_subnormals = true;  // and so a zero
  int unused_low_bits = 0;

  [[nodiscard]] int code_bits() const { return exponent_bits + fraction_bits; }
  [[nodiscard]] int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  [[nodiscard]] int least_exponent() const { return (has_subnormals ? 1 : 0) - bias(); }
};

Format format_of(DType dtype) {
  switch (dtype) {
    case DType::float16: return {5, 10, 0x7bff, 0x7e00, true};
    case DType::bfloat16: return {8, 7, 0x7f7f, 0x7fc0, true};
    case DType::float32: return {8, 23, 0x7f7fffff, 0x7fc00000, true};
    case DType::tfloat32: return {8, 10, 0x3fbff, 0x3fe00, true, true, true, 13};
    case DType::float8_e4m3fn: return {4, 3, 0x7e, 0x7f, false};
    case DType::float8_e5m2: return {5, 2, 0x7b, 0x7f, true};
    case DType::float8_e8m0fnu: return {8, 0, 0xfe, 0xff, false, false, false};
    case DType::float8_e5m3fnu: return {5, 3, 0xfe, 0xff, false, false};
    case DType::float4_e2m1fn: return {2, 1, 0x7, 0x7, false};
    default: throw Error(ErrorKind::internal, std::string(name(dtype)) + " is not a narrow float");
  }
}

/// Whether a magnitude of `units` and a `rest` below one unit goes to the next unit.
bool rounds_outward(std::uint64_t units, double rest, bool negative, RoundingDirection direction) {
  switch (direction) {
    case RoundingDirection::nearest_even: return rest > 0.5 || (rest == 0.5 && units % 2 == 1);
    case RoundingDirection::nearest_away: return rest >= 0.5;
    case RoundingDirection::down: return negative && rest > 0;
    case RoundingDirection::up: return !negative && rest > 0;
    case RoundingDirection::zero: break;
  }
  return false;
}

std::uint64_t code_of(double magnitude, bool negative, const Format& format,
                      RoundingDirection direction) {
  const std::uint64_t infinite_code = format.greatest_code + (format.has_infinity ? 1 : 0);
  if (std::isnan(magnitude)) return format.nan_code;
  if (std::isinf(magnitude)) return infinite_code;
  if (magnitude == 0) return 0;

  const int exponent = std::max(std::ilogb(magnitude), format.least_exponent());
  const double scaled = std::ldexp(magnitude, format.fraction_bits - exponent);
  auto units = static_cast<std::uint64_t>(scaled);
  if (rounds_outward(units, scaled - static_cast<double>(units), negative, direction)) ++units;

  // The leading one of `units` carries into the exponent's field.
  const auto binades = static_cast<std::uint64_t>(exponent - format.least_exponent());
  std::uint64_t code = (binades << format.fraction_bits) + units;
  if (!format.has_subnormals && code > 0) --code;
  if (code <= format.greatest_code) return code;
  return rounds_outward(0, 0.75, negative, direction) ? infinite_code : format.greatest_code;
}

double magnitude_of(std::uint64_t code, const Format& format) {
  if (code > format.greatest_code) {
    const bool infinite = format.has_infinity && code == format.greatest_code + 1;
    return infinite ? std::numeric_limits<double>::infinity()
                    : std::numeric_limits<double>::quiet_NaN();
  }
  const std::uint64_t leading_one = std::uint64_t{1} << format.fraction_bits;
  const auto field = static_cast<int>(code >> format.fraction_bits);
  const bool subnormal = field == 0 && format.has_subnormals;
  const std::uint64_t units = code % leading_one + (subnormal ? 0 : leading_one);
  const int exponent = subnormal ? format.least_exponent() : field - format.bias();
  return std::ldexp(static_cast<double>(units), exponent - format.fraction_bits);
}

}  // namespace

std::uint64_t encode_float(double value, DType dtype, RoundingDirection direction) {
  if (dtype == DType::float64) return std::bit_cast<std::uint64_t>(value);
  const Format format = format_of(dtype);
  const bool negative = format.has_sign && std::signbit(value) && !std::isnan(value);
  const std::uint64_t sign = negative ? std::uint64_t{1} << format.code_bits() : 0;
  return (sign | code_of(std::fabs(value), negative, format, direction)) << format.unused_low_bits;
}

double decode_float(std::uint64_t bits, DType dtype) {
  if (dtype == DType::float64) return std::bit_cast<double>(bits);
  const Format format = format_of(dtype);
  bits >>= format.unused_low_bits;
  const std::uint64_t sign = std::uint64_t{1} << format.code_bits();
  const double magnitude = magnitude_of(bits % sign, format);
  return format.has_sign && (bits & sign) != 0 ? -magnitude : magnitude;
}

double integer_for_narrowing(std::uint64_t magnitude, bool negative) {
  // Rounding to odd: the last bit kept remembers whether anything below it was set.
  constexpr std::uint64_t kDroppedBits = (1 << 11) - 1;
  if (magnitude >> 53 != 0 && (magnitude & kDroppedBits) != 0) {
    magnitude = (magnitude & ~kDroppedBits) | (kDroppedBits + 1);
  }
  const auto value = static_cast<double>(magnitude);
  return negative ? -value : value;
}

}  // namespace tilewire
