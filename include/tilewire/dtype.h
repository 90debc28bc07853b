#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace tilewire {

/// The type of a tile's or an array's elements.
enum class DType : std::uint8_t {
  bool_,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
  tfloat32,
  float8_e4m3fn,
  float8_e5m2,
  float8_e8m0fnu,
  float8_e5m3fnu,
  float4_e2m1fn,
};
inline constexpr int kDTypeCount = static_cast<int>(DType::float4_e2m1fn) + 1;

std::string_view name(DType dtype);
std::optional<DType> dtype_named(std::string_view name);

/// Bits of one element: 8 for `bool_`, 32 for `tfloat32`, 4 for `float4_e2m1fn`.
int bit_width(DType dtype);

/// Bytes that hold one element of a tile. A 4-bit value takes the low half of a byte.
inline int byte_width(DType dtype) { return (bit_width(dtype) + 7) / 8; }

constexpr bool is_signed_integer(DType t) { return t >= DType::int8 && t <= DType::int64; }
constexpr bool is_unsigned_integer(DType t) { return t >= DType::uint8 && t <= DType::uint64; }
constexpr bool is_integer(DType t) { return is_signed_integer(t) || is_unsigned_integer(t); }
constexpr bool is_float(DType t) { return t >= DType::float16; }

/// The floats that are stored, converted and multiplied as matrices, but have no arithmetic.
constexpr bool is_restricted_float(DType t) { return t >= DType::tfloat32; }

}  // namespace tilewire
