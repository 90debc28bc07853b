#pragma once

#include "tilewire/device/ptx/numeric.cuh"

/// Conversions between all element types. Every value but a double or a wide integer is exactly a
/// float, so a conversion widens to float and then rounds once.
namespace tilewire::device {
namespace conversion {

/// A float narrower than `float`, by the fields of its bit pattern.
struct Format {
  int fraction_bits;
  int bias;
  u32 sign;      // the sign bit, or zero
  u32 largest;   // the largest finite pattern
  u32 infinity;  // what an infinity becomes
  u32 nan;       // what a NaN becomes
};

template <class T>
TILEWIRE_HOST_DEVICE constexpr Format format_of() {
  if (Same<T, f16>) return {10, 15, 0x8000, 0x7bff, 0x7c00, 0x7fff};
  if (Same<T, bf16>) return {7, 127, 0x8000, 0x7f7f, 0x7f80, 0x7fff};
  if (Same<T, e4m3>) return {3, 7, 0x80, 0x7e, 0x7e, 0x7f};
  if (Same<T, e5m2>) return {2, 15, 0x80, 0x7b, 0x7c, 0x7f};
  if (Same<T, e5m3>) return {3, 15, 0, 0xfe, 0xfe, 0xff};
  if (Same<T, e2m1>) return {1, 1, 0x8, 0x7, 0x7, 0x7};
  return {10, 127, 0x40000, 0x3fbff, 0x3fc00, 0x3ffff};  // tf32 without its unused bits
}

enum : u32 {
  kFloatInfinity = 0x7f800000,
  kFloatNan = 0x7fffffff,
  kSmallestE8m0 = 0x00400000,  // 2^-127 as a float
};

template <Round kRound>
TILEWIRE_DEVICE bool rounds_toward_zero(bool negative) {
  return kRound == Round::zero || kRound == (negative ? Round::up : Round::down);
}

/// A magnitude divided by 2^shift, for a shift from 1 to 30.
template <Round kRound>
TILEWIRE_DEVICE u32 shift_rounding(u32 magnitude, int shift, bool negative) {
  const u32 half = 1u << (shift - 1);
  if constexpr (kRound == Round::standard) {
    return (magnitude + half - 1 + (magnitude >> shift & 1)) >> shift;
  } else if constexpr (kRound == Round::away) {
    return (magnitude + half) >> shift;
  } else {
    return (magnitude + (rounds_toward_zero<kRound>(negative) ? 0 : 2 * half - 1)) >> shift;
  }
}

/// Rounds with integer arithmetic, for the formats and modes that no instruction has.
template <class To, Round kRound>
TILEWIRE_DEVICE To encode(float x) {
  constexpr Format kTo = format_of<To>();
  const u32 magnitude = bit_cast<u32>(x) & kFloatNan;
  const bool negative = kTo.sign != 0 && bit_cast<i32>(x) < 0;
  // Lower the exponent as far as the target allows, and shift the fraction by the rest.
  const int exponent = magnitude >> 23 ? int(magnitude >> 23) : 1;
  const int wanted = exponent - 127 + kTo.bias;
  const int kept = wanted > 1 ? wanted : 1;
  const int shift = 23 - kTo.fraction_bits + kept - wanted;
  u32 bits = shift_rounding<kRound>(magnitude - (u32(exponent - kept) << 23),
                                    shift < 30 ? shift : 30, negative);
  if (bits > kTo.largest) {
    const bool stays_finite = rounds_toward_zero<kRound>(negative) && magnitude < kFloatInfinity;
    bits = stays_finite ? kTo.largest : kTo.infinity;
  }
  bits = magnitude > kFloatInfinity ? kTo.nan : bits | (negative ? kTo.sign : 0);
  return {static_cast<decltype(To::bits)>(Same<To, tf32> ? bits << 13 : bits)};
}

template <Round kRound>
TILEWIRE_DEVICE e8m0 encode_scale(float x) {
  const u32 magnitude = bit_cast<u32>(x) & kFloatNan;
  if (magnitude > kFloatInfinity) return {0xff};
  if (magnitude <= kSmallestE8m0) return {0};
  // The significand is always 1, which is odd, so a tie goes up.
  constexpr Round kMode = kRound == Round::standard ? Round::away : kRound;
  const u32 normalised = magnitude >> 23 ? magnitude : 2 * (magnitude - kSmallestE8m0);
  const u32 bits = shift_rounding<kMode>(normalised, 23, false);
  return {u8(bits < 0xfe ? bits : 0xfe)};
}

/// For the formats without infinities.
template <class From>
TILEWIRE_DEVICE float decode(From x) {
  constexpr Format kFrom = format_of<From>();
  const u32 magnitude = x.bits & (kFrom.largest | 1);
  if (magnitude > kFrom.largest) return bit_cast<float>(kFloatNan);
  // With the fields in a float's places, only the bias is wrong, for subnormals too.
  const u32 moved = magnitude << (23 - kFrom.fraction_bits) | (x.bits & kFrom.sign ? 1u << 31 : 0);
  return bit_cast<float>(moved) * bit_cast<float>(u32(254 - kFrom.bias) << 23);
}

/// Exact, except that a double or a wide integer is rounded to odd: toward zero, with the last bit
/// set if anything was lost. Rounding that again to fewer bits is the same as rounding once.
template <class From>
TILEWIRE_DEVICE float widen(From x) {
  if constexpr (Same<From, double>) {
    const float near = native::to_float<Round::zero>(x);
    return bit_cast<float>(bit_cast<u32>(near) | (near != x));
  } else if constexpr (OneOf<From, i64, u64>) {
    const bool fits_double = (x >> 52) == 0 || (Signed<From> && (x >> 52) == From(-1));
    return widen(double(fits_double || (x & 0xfff) == 0 ? x : (x & ~From(0xfff)) | 0x800));
  } else if constexpr (OneOf<From, i32, u32>) {
    return widen(double(x));
  } else if constexpr (OneOf<From, bool, float> || Integer<From>) {
    return x;
  } else if constexpr (OneOf<From, bf16, tf32>) {
    return bit_cast<float>(u32(x.bits) << (Same<From, bf16> ? 16 : 0));
  } else if constexpr (Same<From, f16> || (Same<From, e4m3> && native::kConvertsFloat8)) {
    return native::widen(x);
  } else if constexpr (Same<From, e5m2>) {
    return native::widen(f16{u16(x.bits << 8)});
  } else if constexpr (Same<From, e8m0>) {
    return bit_cast<float>(x.bits == 0xff ? kFloatNan : x.bits ? u32(x.bits) << 23 : kSmallestE8m0);
  } else {
    return decode(x);
  }
}

template <class To, Round kRound>
concept HasPairInstruction = kRound == Round::standard &&
                             (Half<To> || (OneOf<To, e4m3, e5m2> && bool(native::kConvertsFloat8)));

template <class To>
TILEWIRE_DEVICE void narrow_pair(To& a, To& b, float x, float y) {
  native::narrow_pair(a, b, x, y);
  if constexpr (Same<To, e5m2>) {
    // The instruction saturates; the pattern after the largest is infinity.
    constexpr float kOverflow = 61440;
    a.bits += ::fabsf(x) >= kOverflow;
    b.bits += ::fabsf(y) >= kOverflow;
  }
}

template <class To, Round kRound>
TILEWIRE_DEVICE To narrow(float x) {
  constexpr bool kHasInstruction = Half<To> || (Same<To, tf32> && native::kConvertsTf32);
  if constexpr (kRound == Round::standard && kHasInstruction) {
    return native::narrow<To>(x);
  } else if constexpr (HasPairInstruction<To, kRound>) {
    To result, unused;
    narrow_pair(result, unused, x, 0);
    return result;
  } else if constexpr (Same<To, e8m0>) {
    return encode_scale<kRound>(x);
  } else {
    return encode<To, kRound>(x);
  }
}

template <class To, class From>
TILEWIRE_DEVICE To truncate(From x) {
  const To result = To(native::truncate<Choose<(sizeof(To) < 4), i32, To>>(x));
  if constexpr (sizeof(To) == 8 || sizeof(From) == 8) return x == x ? result : To(0);
  return result;
}

}  // namespace conversion

/// `astype`. Integers wrap. A float becomes an integer toward zero, saturating at 32 or 64 bits,
/// and NaN becomes zero. A float that overflows becomes infinite, or the largest value of a format
/// without infinities. The unsigned floats take the magnitude.
template <class To, Round kRound = Round::standard, class From>
TILEWIRE_DEVICE To convert(From x) {
  constexpr bool kFromBuiltIn = Integer<From> || OneOf<From, bool, float, double>;
  if constexpr (Same<To, From>) {
    return x;
  } else if constexpr (!kFromBuiltIn) {
    return convert<To, kRound>(conversion::widen(x));
  } else if constexpr (Integer<To> && OneOf<From, float, double>) {
    return conversion::truncate<To>(x);
  } else if constexpr (Same<To, float> && Same<From, double> && kRound != Round::standard) {
    return native::to_float<kRound>(x);
  } else if constexpr (Integer<To> || OneOf<To, bool, float, double>) {
    return To(x);
  } else if constexpr (Integer<From> && OneOf<To, f16, e4m3, e5m2, e5m3, e2m1>) {
    return conversion::narrow<To, kRound>(float(x));  // inexact only where `To` overflows anyway
  } else {
    return conversion::narrow<To, kRound>(conversion::widen(x));
  }
}

/// `a = convert(x)` and `b = convert(y)`, in one instruction where there is one.
template <class To, Round kRound = Round::standard, class From>
TILEWIRE_DEVICE void convert_pair(To& a, To& b, From x, From y) {
  if constexpr (conversion::HasPairInstruction<To, kRound> && !Same<To, From> && !Integer<From>) {
    conversion::narrow_pair(a, b, conversion::widen(x), conversion::widen(y));
  } else {
    a = convert<To, kRound>(x);
    b = convert<To, kRound>(y);
  }
}

}  // namespace tilewire::device
