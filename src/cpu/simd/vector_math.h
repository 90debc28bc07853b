#pragma once

#include "cpu/simd/loop_forms.h"

// Functions of one `float` without calls or tables, which the compiler can vectorise. Each
// transcendental one is within 3 units in the last place. For the linkage, see loop_forms.h.
namespace tilewire::cpu {
namespace {

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2OfE = 1.44269504088896340736F;
constexpr u32 kSignBit = 0x80000000U;

/// Fused where that costs nothing.
inline float multiply_add(float a, float b, float c) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
  return __builtin_fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

/// The coefficients start with the constant term.
template <class... Rest>
float polynomial(float x, double first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return static_cast<float>(first);
  } else {
    return multiply_add(polynomial(x, rest...), x, static_cast<float>(first));
  }
}

/// Keeps a NaN.
inline float clamp(float x, float least, float greatest) {
  x = x < least ? least : x;
  return x > greatest ? greatest : x;
}

/// Adding this to a small float leaves the nearest integer in the low bits of the sum.
constexpr float kIntegerShifter = 0x1.8p23F;

/// e^r * 2^n, for |r| <= ln(2) / 2 and `shifted` = n + kIntegerShifter.
inline float scaled_exp(float r, float shifted) {
  const float series =
      polynomial(r, 1.0, 1.0, 1.0 / 2, 1.0 / 6, 1.0 / 24, 1.0 / 120, 1.0 / 720, 1.0 / 5040);
  // Two factors reach the subnormals and infinity, which one could not express.
  const u32 n = bits_of(shifted) - bits_of(kIntegerShifter);
  const auto half = static_cast<u32>(static_cast<i32>(n) >> 1);
  return series * from_bits<float>((half + 127) << 23) * from_bits<float>((n - half + 127) << 23);
}

// ln(2) in two parts. The first has so few bits that its product with an exponent is exact.
constexpr float kLn2High = 0x1.62e4p-1F;
constexpr float kLn2Low = static_cast<float>(0.693147180559945309417 - 0x1.62e4p-1);

inline float exp_f32(float x) {
  x = clamp(x, -110, 90);
  const float shifted = multiply_add(x, kLog2OfE, kIntegerShifter);
  const float n = shifted - kIntegerShifter;
  return scaled_exp(multiply_add(n, -kLn2Low, multiply_add(n, -kLn2High, x)), shifted);
}

inline float exp2_f32(float x) {
  x = clamp(x, -160, 130);
  const float shifted = x + kIntegerShifter;
  return scaled_exp((x - (shifted - kIntegerShifter)) * (kLn2High + kLn2Low), shifted);
}

/// x = 2^exponent * e^remainder, with |remainder| <= ln(2) / 2.
struct Logarithm {
  float exponent;
  float remainder;
};

inline Logarithm split_logarithm(float x) {
  const bool subnormal = x < 0x1p-126F;
  const u32 bits = bits_of(x * (subnormal ? 0x1p23F : 1.0F));
  const i32 exponent = static_cast<i32>(bits - bits_of(0.70710678F)) >> 23;
  const float f = from_bits<float>(bits - (static_cast<u32>(exponent) << 23)) - 1;
  // ln(1 + f) = 2 atanh(s), and 2s = f - sf.
  const float s = f / (2 + f);
  const float tail = s * s * polynomial(s * s, 2.0 / 3, 2.0 / 5, 2.0 / 7, 2.0 / 9);
  return {static_cast<float>(exponent) - (subnormal ? 23.0F : 0.0F), multiply_add(s, tail - f, f)};
}

inline float with_logarithm_limits(float x, float value) {
  value = x < kInfinity ? value : x;
  value = x == 0 ? -kInfinity : value;
  return x < 0 ? __builtin_nanf("") : value;
}

inline float log_f32(float x) {
  const Logarithm parts = split_logarithm(x);
  const float low = multiply_add(parts.exponent, kLn2Low, parts.remainder);
  return with_logarithm_limits(x, multiply_add(parts.exponent, kLn2High, low));
}

inline float log2_f32(float x) {
  const Logarithm parts = split_logarithm(x);
  return with_logarithm_limits(x, multiply_add(parts.remainder, kLog2OfE, parts.exponent));
}

inline float tanh_f32(float x) {
  const float magnitude = __builtin_fabsf(x);
  // Near zero the closed form cancels, and Taylor's series takes over.
  const float series =
      polynomial(x * x, -1.0 / 3, 2.0 / 15, -17.0 / 315, 62.0 / 2835, -1382.0 / 155925,
                 21844.0 / 6081075, -929569.0 / 638512875, 6404582.0 / 10854718875);
  const float near = multiply_add(magnitude * (x * x), series, magnitude);
  const float far = 1 - 2 / (exp_f32(2 * magnitude) + 1);
  return __builtin_copysignf(magnitude < 0.55F ? near : far, x);
}

inline float flush_subnormal(float x) {
  const u32 bits = bits_of(x);
  return from_bits<float>((bits & 0x7f800000U) == 0 ? bits & kSignBit : bits);
}

/// Rounds away the low bits of `bits`, to nearest even, and shifts them out.
template <int kDropped>
u32 round_off(u32 bits) {
  return (bits + ((1U << (kDropped - 1)) - 1) + ((bits >> kDropped) & 1)) >> kDropped;
}

inline u16 to_bfloat16(float x) { return x != x ? 0x7fc0 : round_off<16>(bits_of(x)); }
inline float from_bfloat16(u16 x) { return from_bits<float>(u32{x} << 16); }
inline u32 to_tfloat32(float x) { return x != x ? 0x7fc00000 : round_off<13>(bits_of(x)) << 13; }
inline u32 from_tfloat32(u32 x) { return x >> 13 << 13; }

/// A signed float with fewer exponent bits than `float`. The codes leave out the sign.
template <class Storage, int kExponentBits, int kFractionBits, u32 kGreatestCode, u32 kOverflowCode,
          u32 kNanCode>
struct SmallFloat {
  static constexpr int kDropped = 23 - kFractionBits;
  static constexpr int kSignPosition = kExponentBits + kFractionBits;
  /// The difference between the two exponent biases, in the place of `float`'s exponent.
  static constexpr u32 kRebias = (128U - (1U << (kExponentBits - 1))) << 23;
  static constexpr u32 kLeastNormal = kRebias + (1U << 23);
  /// A float whose last place is worth the least subnormal.
  static constexpr u32 kSubnormalShifter = kLeastNormal + (u32{kDropped} << 23);

  static Storage encode(float x) {
    const float magnitude = __builtin_fabsf(x);
    const u32 subnormal =
        bits_of(magnitude + from_bits<float>(kSubnormalShifter)) - kSubnormalShifter;
    const u32 normal = round_off<kDropped>(bits_of(magnitude) - kRebias);
    u32 code = normal < kOverflowCode ? normal : kOverflowCode;
    code = magnitude < from_bits<float>(kLeastNormal) ? subnormal : code;
    return x != x ? kNanCode : code | (bits_of(x) >> 31 << kSignPosition);
  }

  static float decode(Storage stored) {
    const u32 code = stored & ((1U << kSignPosition) - 1);
    const float subnormal =
        from_bits<float>(kSubnormalShifter + code) - from_bits<float>(kSubnormalShifter);
    u32 bits = code < (1U << kFractionBits) ? bits_of(subnormal) : (code << kDropped) + kRebias;
    const u32 not_finite = code == kOverflowCode ? 0x7f800000U : 0x7fc00000U;
    bits = code > kGreatestCode ? not_finite : bits;
    return from_bits<float>(bits | (u32{stored} >> kSignPosition << 31));
  }
};

using Float16 = SmallFloat<u16, 5, 10, 0x7bff, 0x7c00, 0x7e00>;
using Float8E4M3 = SmallFloat<u8, 4, 3, 0x7e, 0x7e, 0x7f>;
using Float8E5M2 = SmallFloat<u8, 5, 2, 0x7b, 0x7c, 0x7f>;

}  // namespace
}  // namespace tilewire::cpu
