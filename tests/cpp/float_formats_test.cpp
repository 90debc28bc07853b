#include "support/float_formats.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <limits>
#include <random>

namespace tilewire {
namespace {

using enum DType;
using enum RoundingDirection;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr DType kSmallFloats[] = {float16,        bfloat16,       float8_e4m3fn, float8_e5m2,
                                  float8_e8m0fnu, float8_e5m3fnu, float4_e2m1fn};

TEST(FloatFormats, KnownCodes) {
  EXPECT_EQ(encode_float(1, float16), 0x3c00);
  EXPECT_EQ(encode_float(-0.0, float16), 0x8000);
  EXPECT_EQ(encode_float(0x1p-24, float16), 1);
  EXPECT_EQ(encode_float(-2, bfloat16), 0xc000);
  EXPECT_EQ(encode_float(1 + 0x1p-10, tfloat32), 0x3f802000);
  EXPECT_EQ(encode_float(448, float8_e4m3fn), 0x7e);
  EXPECT_EQ(encode_float(57344, float8_e5m2), 0x7b);
  EXPECT_EQ(encode_float(1, float8_e8m0fnu), 127);
  EXPECT_EQ(encode_float(1, float8_e5m3fnu), 15 << 3);
  EXPECT_EQ(encode_float(-1.5, float4_e2m1fn), 0xb);
}

TEST(FloatFormats, EveryCodeComesBack) {
  for (const DType dtype : kSmallFloats) {
    for (std::uint64_t code = 0; code < (1U << bit_width(dtype)); ++code) {
      const double value = decode_float(code, dtype);
      if (std::isnan(value)) continue;
      for (const auto direction : {nearest_even, zero, down, up, nearest_away}) {
        ASSERT_EQ(encode_float(value, dtype, direction), code) << name(dtype);
      }
    }
  }
}

TEST(FloatFormats, MidpointsGoWhereTheDirectionSays) {
  for (const DType dtype : {float16, bfloat16, float8_e4m3fn, float8_e5m2, float4_e2m1fn}) {
    const std::uint64_t sign = 1U << (bit_width(dtype) - 1);
    for (std::uint64_t code = 0; code + 1 < sign; ++code) {
      const double middle = (decode_float(code, dtype) + decode_float(code + 1, dtype)) / 2;
      if (!std::isfinite(middle)) break;
      ASSERT_EQ(encode_float(middle, dtype), code + code % 2);
      ASSERT_EQ(encode_float(std::nextafter(middle, 0), dtype, nearest_away), code);
      ASSERT_EQ(encode_float(middle, dtype, nearest_away), code + 1);
      ASSERT_EQ(encode_float(middle, dtype, up), code + 1);
      ASSERT_EQ(encode_float(middle, dtype, down), code);
      ASSERT_EQ(encode_float(-middle, dtype, up), sign + code);
      ASSERT_EQ(encode_float(-middle, dtype, down), sign + code + 1);
      ASSERT_EQ(encode_float(-middle, dtype, zero), sign + code);
    }
  }
}

TEST(FloatFormats, Float32AgreesWithTheProcessor) {
  std::mt19937_64 random(1);
  for (int i = 0; i < 20000; ++i) {
    const double value = std::ldexp(static_cast<double>(random() >> 11), i % 300 - 220);
    ASSERT_EQ(encode_float(value, float32),
              std::bit_cast<std::uint32_t>(static_cast<float>(value)));
  }
}

TEST(FloatFormats, ValuesOutOfRange) {
  EXPECT_EQ(round_float(65520, float16), kInfinity);
  EXPECT_EQ(round_float(65519, float16), 65504);
  EXPECT_EQ(round_float(1e300, float16, zero), 65504);
  EXPECT_EQ(round_float(-1e300, float16, up), -65504);
  EXPECT_EQ(round_float(-1e300, float16, down), -kInfinity);
  EXPECT_EQ(round_float(1e6, float8_e5m2), kInfinity);
  EXPECT_EQ(round_float(-kInfinity, float8_e4m3fn), -448);
  EXPECT_EQ(round_float(100, float4_e2m1fn), 6);
  EXPECT_EQ(round_float(0, float8_e8m0fnu, zero), 0x1p-127);
  EXPECT_EQ(round_float(-3, float8_e8m0fnu, up), 4);
  EXPECT_TRUE(std::isnan(round_float(std::nan(""), float8_e4m3fn)));
}

TEST(FloatFormats, LongIntegersRoundOnce) {
  const std::uint64_t just_above_a_tie = (1ULL << 62) + (1ULL << 54) + 1;
  EXPECT_EQ(round_float(integer_for_narrowing(just_above_a_tie, false), bfloat16), 0x1p62 + 0x1p55);
  EXPECT_EQ(integer_for_narrowing(5, true), -5);
}

}  // namespace
}  // namespace tilewire
