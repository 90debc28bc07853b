#pragma once

#include "tilewire/device/numeric_convert.cuh"

/// The elementwise operations of the tile IR, on one element. An operation's attributes are its
/// leading template arguments. Everything is a template, so what a kernel does not use costs its
/// compilation next to nothing.
namespace tilewire::device::op {

/// The unsigned type in which arithmetic on the integer `T` wraps.
template <class T>
using Wrapping = Choose<sizeof(T) == 8, u64, u32>;

/// The 16-bit floats compute in float.
template <class T>
TILEWIRE_DEVICE auto promote(T x) {
  return convert<Choose<Half<T>, float, T>>(x);
}

/// Plain C++ arithmetic does the job, and the optimiser can see through it.
template <Round kRound, bool kFlush>
concept Plain = kRound == Round::standard && !kFlush;

enum : u16 { kHalfSign = 0x8000 };

template <Half T>
TILEWIRE_DEVICE T one() {
  return {Same<T, f16> ? 0x3c00 : 0x3f80};
}

// ---- Comparisons

#define TILEWIRE_COMPARISON(name, symbol) \
  template <class T>                      \
  TILEWIRE_DEVICE bool name(T x, T y) {   \
    return promote(x) symbol promote(y);  \
  }
TILEWIRE_COMPARISON(ge, >=)
TILEWIRE_COMPARISON(gt, >)
TILEWIRE_COMPARISON(le, <=)
TILEWIRE_COMPARISON(lt, <)
TILEWIRE_COMPARISON(eq, ==)
TILEWIRE_COMPARISON(ne, !=)
#undef TILEWIRE_COMPARISON

template <class T>
TILEWIRE_DEVICE bool isnan(T x) {
  const auto wide = convert<Choose<Same<T, double>, double, float>>(x);
  return wide != wide;
}

// ---- Bits

template <class T>
TILEWIRE_DEVICE T bit_not(T x) {
  return T(x ^ T(-1));
}
template <class T>
TILEWIRE_DEVICE T bit_and(T x, T y) {
  return T(x & y);
}
template <class T>
TILEWIRE_DEVICE T bit_or(T x, T y) {
  return T(x | y);
}
template <class T>
TILEWIRE_DEVICE T bit_xor(T x, T y) {
  return T(x ^ y);
}
template <class T>
TILEWIRE_DEVICE T shl(T x, T y) {
  return T(Wrapping<T>(x) << (y & (8 * sizeof(T) - 1)));
}
template <class T>
TILEWIRE_DEVICE T shr(T x, T y) {
  return T(x >> (y & (8 * sizeof(T) - 1)));
}

// ---- Arithmetic

template <class T>
TILEWIRE_DEVICE T neg(T x) {
  if constexpr (Integer<T>) {
    return T(-Wrapping<T>(x));
  } else if constexpr (Half<T>) {
    return {u16(x.bits ^ kHalfSign)};
  } else if constexpr (OneOf<T, float, double>) {
    return -x;
  } else {
    return convert<T>(-convert<float>(x));
  }
}

template <class T>
TILEWIRE_DEVICE T abs(T x) {
  if constexpr (Signed<T>) {
    return x < 0 ? neg(x) : x;
  } else if constexpr (Integer<T> || Same<T, bool>) {
    return x;
  } else if constexpr (Half<T>) {
    return {u16(x.bits & ~kHalfSign)};
  } else if constexpr (Same<T, double>) {
    return ::fabs(x);
  } else {
    return convert<T>(::fabsf(convert<float>(x)));
  }
}

template <Round kRound = Round::standard, bool kFlush = false, class T>
TILEWIRE_DEVICE T fma(T x, T y, T z) {
  if constexpr (Half<T> && Plain<kRound, kFlush>) {
    return native::half_fma(x, y, z);
  } else if constexpr (Same<T, float> && Plain<kRound, kFlush>) {
    return ::fmaf(x, y, z);
  } else {
    return convert<T, kRound>(native::fma<kRound, kFlush>(promote(x), promote(y), promote(z)));
  }
}

// sm_80 has no bf16 addition or product, and later GPUs run those as this same fma.
#define TILEWIRE_ARITHMETIC(name, symbol, ...)                                         \
  template <Round kRound = Round::standard, bool kFlush = false, class T>              \
  TILEWIRE_DEVICE T name(T x, T y) {                                                   \
    if constexpr (Integer<T>) {                                                        \
      return T(Wrapping<T>(x) symbol Wrapping<T>(y));                                  \
    } else if constexpr (!Plain<kRound, kFlush>) {                                     \
      return convert<T, kRound>(native::name<kRound, kFlush>(promote(x), promote(y))); \
    } else if constexpr (Half<T>) {                                                    \
      return native::half_fma(__VA_ARGS__);                                            \
    } else {                                                                           \
      return x symbol y;                                                               \
    }                                                                                  \
  }
TILEWIRE_ARITHMETIC(add, +, x, one<T>(), y)
TILEWIRE_ARITHMETIC(sub, -, y, neg(one<T>()), x)
TILEWIRE_ARITHMETIC(mul, *, x, y, T{kHalfSign})
#undef TILEWIRE_ARITHMETIC

/// As the tensor cores add 32 products of integers to their accumulator.
TILEWIRE_DEVICE i32 add_saturating(i32 x, i32 y) {
  constexpr i64 kMost = 0x7fff'ffff;
  const i64 sum = i64{x} + y;
  return static_cast<i32>(sum > kMost ? kMost : sum < ~kMost ? ~kMost : sum);
}

template <Round kRound = Round::standard, bool kFlush = false, class T>
TILEWIRE_DEVICE T div(T x, T y) {
  if constexpr (kRound == Round::approx) {
    return native::div_approx<kFlush>(x, y);
  } else if constexpr (kRound == Round::full) {
    return native::div_full<kFlush>(x, y);
  } else if constexpr (Plain<kRound, kFlush>) {
    return convert<T>(promote(x) / promote(y));
  } else {
    return convert<T, kRound>(native::div<kRound, kFlush>(promote(x), promote(y)));
  }
}

/// A constant divisor leaves a shift or a product, and no test. A divisor of zero gives zero, here
/// and in `mod` and `ceildiv`, as on the CPU and in NumPy.
template <class T>
TILEWIRE_DEVICE T floordiv(T x, T y) {
  if (y > 0 && (y & (y - 1)) == 0) return T(x >> native::count_ones(y - 1));
  if (y == 0) return 0;
  const T quotient = native::quotient(x, y);
  if constexpr (Signed<T>) {
    const T rest = sub(x, mul(quotient, y));
    return sub(quotient, T(y > 0 ? rest < 0 : rest > 0));
  } else {
    return quotient;
  }
}

template <class T>
TILEWIRE_DEVICE T mod(T x, T y) {
  if constexpr (Integer<T>) {
    return y == 0 ? T(0) : sub(x, mul(floordiv(x, y), y));
  } else {
    const auto divisor = promote(y);
    const auto rest = ::fmod(promote(x), divisor);
    if (rest == 0) return convert<T>(divisor < 0 ? -0.0f : 0.0f);
    return convert<T>((rest < 0) != (divisor < 0) ? rest + divisor : rest);
  }
}

template <class T>
TILEWIRE_DEVICE T ceildiv(T x, T y) {
  return add(floordiv(x, y), T(mod(x, y) != 0));
}

#define TILEWIRE_EXTREMUM(name, symbol)                                      \
  template <bool kFlush = false, bool kPropagateNan = false, class T>        \
  TILEWIRE_DEVICE T name(T x, T y) {                                         \
    if constexpr (Integer<T> || Same<T, bool>) {                             \
      return x symbol y ? x : y;                                             \
    } else if constexpr (Same<T, double>) {                                  \
      return kPropagateNan && (x != x || y != y) ? x + y : ::f##name(x, y);  \
    } else if constexpr (kPropagateNan) {                                    \
      return convert<T>(native::name##_nan<kFlush>(promote(x), promote(y))); \
    } else {                                                                 \
      return convert<T>(native::name<kFlush>(promote(x), promote(y)));       \
    }                                                                        \
  }
TILEWIRE_EXTREMUM(min, <)
TILEWIRE_EXTREMUM(max, >)
#undef TILEWIRE_EXTREMUM

// ---- Functions. CUDA overloads its math library for float and double.

#define TILEWIRE_LIBRARY_FUNCTION(name)                      \
  template <class T, class... Rest>                          \
  TILEWIRE_DEVICE T name(T x, Rest... rest) {                \
    return convert<T>(::name(promote(x), promote(rest)...)); \
  }
TILEWIRE_LIBRARY_FUNCTION(floor)
TILEWIRE_LIBRARY_FUNCTION(ceil)
TILEWIRE_LIBRARY_FUNCTION(log)
TILEWIRE_LIBRARY_FUNCTION(log2)
TILEWIRE_LIBRARY_FUNCTION(sin)
TILEWIRE_LIBRARY_FUNCTION(cos)
TILEWIRE_LIBRARY_FUNCTION(tan)
TILEWIRE_LIBRARY_FUNCTION(sinh)
TILEWIRE_LIBRARY_FUNCTION(cosh)
TILEWIRE_LIBRARY_FUNCTION(pow)
TILEWIRE_LIBRARY_FUNCTION(atan2)
#undef TILEWIRE_LIBRARY_FUNCTION

template <bool kFlush = false, class T>
TILEWIRE_DEVICE T exp2(T x) {
  if constexpr (Same<T, double>) {
    return ::exp2(x);
  } else {
    // What is subnormal as a float is zero as an f16.
    return convert<T>(native::exp2_approx<(kFlush || Same<T, f16>)>(promote(x)));
  }
}

template <Round kRound = Round::standard, class T>
TILEWIRE_DEVICE T exp(T x) {
  if constexpr (kRound == Round::approx || Half<T>) {
    constexpr float kLog2E = 1.4426950408889634f;
    return convert<T>(native::exp2_approx<Same<T, f16>>(promote(x) * kLog2E));
  } else {
    return ::exp(x);
  }
}

template <Round kRound = Round::standard, class T>
TILEWIRE_DEVICE T tanh(T x) {
  if constexpr (kRound == Round::approx) {
    return native::tanh_approx(x);
  } else {
    return convert<T>(::tanh(promote(x)));
  }
}

template <Round kRound = Round::standard, bool kFlush = false, class T>
TILEWIRE_DEVICE T sqrt(T x) {
  if constexpr (kRound == Round::approx) {
    return native::sqrt_approx<kFlush>(x);
  } else {
    return convert<T, kRound>(native::sqrt<kRound, kFlush>(promote(x)));
  }
}

template <bool kFlush = false, class T>
TILEWIRE_DEVICE T rsqrt(T x) {
  if constexpr (Same<T, double>) {
    return ::rsqrt(x);
  } else {
    return convert<T>(native::rsqrt_approx<kFlush>(promote(x)));
  }
}

/// By repeated squaring, which a constant exponent unrolls into a few products.
template <class T>
TILEWIRE_DEVICE T powi(T x, i32 exponent) {
  auto square = promote(x);
  decltype(square) power = 1;
  for (u32 rest = exponent < 0 ? -u32(exponent) : u32(exponent); rest != 0; rest >>= 1) {
    if (rest & 1) power *= square;
    square *= square;
  }
  return convert<T>(exponent < 0 ? 1 / power : power);
}

}  // namespace tilewire::device::op
