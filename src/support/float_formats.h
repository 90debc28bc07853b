#pragma once

#include <cstdint>

#include "tilewire/dtype.h"

/// Exact conversions between `double` and the bits of every float dtype. A double holds every value
/// of every dtype, so decoding and then encoding converts any dtype to any other with one rounding.
namespace tilewire {

enum class RoundingDirection : std::uint8_t { nearest_even, zero, down, up, nearest_away };

/// The bits of `value` in `dtype`, at the low end; a `tfloat32` is laid out as a `float32`.
///
/// A dtype with an infinity overflows as IEEE 754 says, and the others saturate. An unsigned dtype
/// takes the magnitude. `float8_e8m0fnu`, which has no zero, gives its least value for it, and
/// `float4_e2m1fn`, which has no NaN, gives its greatest for that.
std::uint64_t encode_float(double value, DType dtype,
                           RoundingDirection direction = RoundingDirection::nearest_even);

/// The value of the low `bit_width(dtype)` bits of `bits`.
double decode_float(std::uint64_t bits, DType dtype);

/// The value of `dtype` that `encode_float` chooses.
inline double round_float(double value, DType dtype,
                          RoundingDirection direction = RoundingDirection::nearest_even) {
  return decode_float(encode_float(value, dtype, direction), dtype);
}

/// A double that every narrower float dtype rounds just as it would round the integer itself. A
/// plain cast would round twice.
double integer_for_narrowing(std::uint64_t magnitude, bool negative);

}  // namespace tilewire
