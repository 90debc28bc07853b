#pragma once

#include "host_gpu/instructions.h"
#include "tilewire/device/numeric_types.cuh"

/// The approximate instructions are as exact here as the C library.
namespace tilewire::device::native {

enum : bool { kConvertsFloat8 = __CUDA_ARCH__ >= 890, kConvertsTf32 = __CUDA_ARCH__ >= 900 };

template <bool kFlush, class T>
T flushed(T x) {
  return kFlush && Same<T, float> && ::fabs(x) < 0x1p-126F ? x * 0 : x;
}

template <host_gpu::Operation kOperation, Round kRound, bool kFlush, class T, class... Operands>
T rounded(Operands... operands) {
  constexpr auto kDirection = host_gpu::Direction(kRound <= Round::up ? int(kRound) : 0);
  return flushed<kFlush>(
      T(host_gpu::compute(kOperation, kDirection, Same<T, float>, flushed<kFlush>(operands)...)));
}

#define HOST_GPU_IEEE(name)                                                   \
  template <Round kRound, bool kFlush, class T, class... Rest>                \
  T name(T x, Rest... rest) {                                                 \
    return rounded<host_gpu::Operation::name, kRound, kFlush, T>(x, rest...); \
  }
HOST_GPU_IEEE(sqrt)
HOST_GPU_IEEE(add)
HOST_GPU_IEEE(sub)
HOST_GPU_IEEE(mul)
HOST_GPU_IEEE(div)
HOST_GPU_IEEE(fma)
#undef HOST_GPU_IEEE

#define HOST_GPU_FLUSHABLE(name, result)   \
  template <bool kFlush>                   \
  float name(float x, float y = 0) {       \
    x = flushed<kFlush>(x);                \
    y = flushed<kFlush>(y);                \
    return flushed<kFlush>(float(result)); \
  }
HOST_GPU_FLUSHABLE(exp2_approx, ::exp2(x))
HOST_GPU_FLUSHABLE(sqrt_approx, __builtin_sqrtf(x))
HOST_GPU_FLUSHABLE(rsqrt_approx, ::rsqrt(x))
HOST_GPU_FLUSHABLE(div_approx, x / y)
HOST_GPU_FLUSHABLE(div_full, x / y)
HOST_GPU_FLUSHABLE(min, ::fmin(x, y))
HOST_GPU_FLUSHABLE(max, ::fmax(x, y))
HOST_GPU_FLUSHABLE(min_nan, x != x || y != y ? x + y : ::fmin(x, y))
HOST_GPU_FLUSHABLE(max_nan, x != x || y != y ? x + y : ::fmax(x, y))
#undef HOST_GPU_FLUSHABLE

inline float tanh_approx(float x) { return ::tanh(x); }

template <class T>
inline constexpr host_gpu::Input kInput = Same<T, f16>    ? host_gpu::Input::f16
                                          : Same<T, bf16> ? host_gpu::Input::bf16
                                          : Same<T, tf32> ? host_gpu::Input::tf32
                                          : Same<T, e4m3> ? host_gpu::Input::e4m3
                                                          : host_gpu::Input::e5m2;

template <class T>
T half_fma(T x, T y, T z) {
  return {u16(host_gpu::fused_multiply_add(kInput<T>, x.bits, y.bits, z.bits))};
}

template <class From>
float widen(From x) {
  return host_gpu::decode(kInput<From>, x.bits);
}

template <class To>
To narrow(float x) {
  return {static_cast<decltype(To::bits)>(host_gpu::encode(kInput<To>, x))};
}

template <class To>
void narrow_pair(To& a, To& b, float x, float y) {
  a = narrow<To>(x);
  b = narrow<To>(y);
}

template <Round kRound>
float to_float(double x) {
  return rounded<host_gpu::Operation::convert, kRound, false, float>(x);
}

template <class To, class From>
To truncate(From x) {
  constexpr To kTopBit = To(1) << (8 * sizeof(To) - 1);
  constexpr To kLeast = Signed<To> ? kTopBit : 0;
  constexpr To kGreatest = ~kLeast;
  if (x != x) return sizeof(To) == 8 || sizeof(From) == 8 ? kTopBit : 0;
  return x <= From(kLeast) ? kLeast : x >= From(kGreatest) ? kGreatest : To(x);
}

template <class T>
T quotient(T x, T y) {
  if (y == 0) return T(-1);
  return Signed<T> && y == T(-1) ? T(0 - u64(x)) : T(x / y);
}

template <class T>
int count_ones(T x) {
  int count = 0;
  for (u64 rest = x; rest != 0; rest &= rest - 1) ++count;
  return count;
}

}  // namespace tilewire::device::native
