#pragma once

#include "tilewire/device/numeric_types.cuh"

/// The arithmetic instructions that C++ has no spelling for. `numeric.cuh` is the interface.
namespace tilewire::device::native {

enum : bool { kConvertsFloat8 = TILEWIRE_ARCH >= 890, kConvertsTf32 = TILEWIRE_ARCH >= 900 };

// Emits `name.{rn,rz,rm,rp}tail`, as the constant `kRound` says.
#define TILEWIRE_ROUNDED(name, tail, ...)       \
  if constexpr (kRound == Round::zero) {        \
    asm(name ".rz" tail __VA_ARGS__);           \
  } else if constexpr (kRound == Round::down) { \
    asm(name ".rm" tail __VA_ARGS__);           \
  } else if constexpr (kRound == Round::up) {   \
    asm(name ".rp" tail __VA_ARGS__);           \
  } else {                                      \
    asm(name ".rn" tail __VA_ARGS__);           \
  }

// Defines `name` for a float or a double. The last arguments are the inputs of each.
#define TILEWIRE_IEEE(name, parameters, operands, inputs32, inputs64)     \
  template <Round kRound, bool kFlush, class T>                           \
  TILEWIRE_DEVICE T name parameters {                                     \
    T r;                                                                  \
    if constexpr (Same<T, double>) {                                      \
      TILEWIRE_ROUNDED(#name, ".f64 " operands, : "=d"(r) : inputs64)     \
    } else if constexpr (kFlush) {                                        \
      TILEWIRE_ROUNDED(#name, ".ftz.f32 " operands, : "=f"(r) : inputs32) \
    } else {                                                              \
      TILEWIRE_ROUNDED(#name, ".f32 " operands, : "=f"(r) : inputs32)     \
    }                                                                     \
    return r;                                                             \
  }
#define TILEWIRE_XY(kind) kind(x), kind(y)
#define TILEWIRE_XYZ(kind) kind(x), kind(y), kind(z)

TILEWIRE_IEEE(sqrt, (T x), "%0, %1;", "f"(x), "d"(x))
TILEWIRE_IEEE(add, (T x, T y), "%0, %1, %2;", TILEWIRE_XY("f"), TILEWIRE_XY("d"))
TILEWIRE_IEEE(sub, (T x, T y), "%0, %1, %2;", TILEWIRE_XY("f"), TILEWIRE_XY("d"))
TILEWIRE_IEEE(mul, (T x, T y), "%0, %1, %2;", TILEWIRE_XY("f"), TILEWIRE_XY("d"))
TILEWIRE_IEEE(div, (T x, T y), "%0, %1, %2;", TILEWIRE_XY("f"), TILEWIRE_XY("d"))
TILEWIRE_IEEE(fma, (T x, T y, T z), "%0, %1, %2, %3;", TILEWIRE_XYZ("f"), TILEWIRE_XYZ("d"))

// Defines `name` on floats as one instruction, which flushes subnormals if `kFlush`.
#define TILEWIRE_FLUSHABLE(name, parameters, head, tail, ...) \
  template <bool kFlush>                                      \
  TILEWIRE_DEVICE float name parameters {                     \
    float r;                                                  \
    if constexpr (kFlush) {                                   \
      asm(head ".ftz" tail : "=f"(r) : __VA_ARGS__);          \
    } else {                                                  \
      asm(head tail : "=f"(r) : __VA_ARGS__);                 \
    }                                                         \
    return r;                                                 \
  }

TILEWIRE_FLUSHABLE(exp2_approx, (float x), "ex2.approx", ".f32 %0, %1;", "f"(x))
TILEWIRE_FLUSHABLE(sqrt_approx, (float x), "sqrt.approx", ".f32 %0, %1;", "f"(x))
TILEWIRE_FLUSHABLE(rsqrt_approx, (float x), "rsqrt.approx", ".f32 %0, %1;", "f"(x))
TILEWIRE_FLUSHABLE(div_approx, (float x, float y), "div.approx", ".f32 %0, %1, %2;", "f"(x), "f"(y))
TILEWIRE_FLUSHABLE(div_full, (float x, float y), "div.full", ".f32 %0, %1, %2;", "f"(x), "f"(y))
TILEWIRE_FLUSHABLE(min, (float x, float y), "min", ".f32 %0, %1, %2;", "f"(x), "f"(y))
TILEWIRE_FLUSHABLE(max, (float x, float y), "max", ".f32 %0, %1, %2;", "f"(x), "f"(y))
TILEWIRE_FLUSHABLE(min_nan, (float x, float y), "min", ".NaN.f32 %0, %1, %2;", "f"(x), "f"(y))
TILEWIRE_FLUSHABLE(max_nan, (float x, float y), "max", ".NaN.f32 %0, %1, %2;", "f"(x), "f"(y))

template <class = void>
TILEWIRE_DEVICE float tanh_approx(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

/// x * y + z in f16 or bf16, rounded once to nearest-even.
template <class T>
TILEWIRE_DEVICE T half_fma(T x, T y, T z) {
  if constexpr (Same<T, f16>) {
    asm("fma.rn.f16 %0, %0, %1, %2;" : "+h"(x.bits) : "h"(y.bits), "h"(z.bits));
  } else {
    asm("fma.rn.bf16 %0, %0, %1, %2;" : "+h"(x.bits) : "h"(y.bits), "h"(z.bits));
  }
  return x;
}

/// f16, or e4m3 if `kConvertsFloat8`.
template <class From>
TILEWIRE_DEVICE float widen(From x) {
  u16 half = x.bits;
  if constexpr (Same<From, e4m3>) {
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(half));
    half = u16(pair);
  }
  float r;
  asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(half));
  return r;
}

/// To nearest-even: f16, bf16, or tf32 if `kConvertsTf32`.
template <class To>
TILEWIRE_DEVICE To narrow(float x) {
  To r;
  if constexpr (Same<To, f16>) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(r.bits) : "f"(x));
  } else if constexpr (Same<To, bf16>) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(r.bits) : "f"(x));
  } else {
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(r.bits) : "f"(x));
  }
  return r;
}

/// To nearest-even: f16, bf16, or, saturating and if `kConvertsFloat8`, e4m3 and e5m2.
template <class To>
TILEWIRE_DEVICE void narrow_pair(To& a, To& b, float x, float y) {
  if constexpr (Half<To>) {
    u32 pair;
    if constexpr (Same<To, f16>) {
      asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(x), "f"(y));
    } else {
      asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(x), "f"(y));
    }
    a.bits = u16(pair);
    b.bits = u16(pair >> 16);
  } else {
    u16 pair;
    if constexpr (Same<To, e4m3>) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(x), "f"(y));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(x), "f"(y));
    }
    a.bits = u8(pair);
    b.bits = u8(pair >> 8);
  }
}

template <Round kRound>
TILEWIRE_DEVICE float to_float(double x) {
  float r;
  TILEWIRE_ROUNDED("cvt", ".f32.f64 %0, %1;", : "=f"(r) : "d"(x))
  return r;
}

/// A float or a double to a 32- or 64-bit integer. Saturates; what NaN gives depends on the types.
template <class To, class From>
TILEWIRE_DEVICE To truncate(From x) {
  if constexpr (Same<To, i32>) {
    return Same<From, float> ? __float2int_rz(x) : __double2int_rz(x);
  } else if constexpr (Same<To, u32>) {
    return Same<From, float> ? __float2uint_rz(x) : __double2uint_rz(x);
  } else if constexpr (Same<To, i64>) {
    return Same<From, float> ? __float2ll_rz(x) : __double2ll_rz(x);
  } else {
    return Same<From, float> ? __float2ull_rz(x) : __double2ull_rz(x);
  }
}

/// The quotient toward zero. A zero divisor or an overflow gives some value and no trap.
template <class T>
TILEWIRE_DEVICE T quotient(T x, T y) {
  return x / y;
}

template <class T>
TILEWIRE_DEVICE int count_ones(T x) {
  return sizeof(T) == 8 ? __popcll(x) : __popc(x);
}

#undef TILEWIRE_ROUNDED
#undef TILEWIRE_IEEE
#undef TILEWIRE_XY
#undef TILEWIRE_XYZ
#undef TILEWIRE_FLUSHABLE

}  // namespace tilewire::device::native
