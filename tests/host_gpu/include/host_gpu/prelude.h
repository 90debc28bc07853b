#pragma once

/// What NVRTC gives every source unasked: CUDA's keywords and its math library.

#include "host_gpu/instructions.h"

#define __device__
#define __host__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) alignas(bytes)
#define __builtin_assume(condition) ((condition) ? void() : host_gpu::break_assumption())

#define HOST_GPU_UNARY(name)                                    \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
#define HOST_GPU_BINARY(name)                                               \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
  inline double name(double x, double y) { return __builtin_##name(x, y); }
HOST_GPU_UNARY(fabs)
HOST_GPU_UNARY(floor)
HOST_GPU_UNARY(ceil)
HOST_GPU_UNARY(exp)
HOST_GPU_UNARY(exp2)
HOST_GPU_UNARY(log)
HOST_GPU_UNARY(log2)
HOST_GPU_UNARY(sin)
HOST_GPU_UNARY(cos)
HOST_GPU_UNARY(tan)
HOST_GPU_UNARY(sinh)
HOST_GPU_UNARY(cosh)
HOST_GPU_UNARY(tanh)
HOST_GPU_BINARY(fmod)
HOST_GPU_BINARY(pow)
HOST_GPU_BINARY(atan2)
#undef HOST_GPU_UNARY
#undef HOST_GPU_BINARY

inline float fabsf(float x) { return __builtin_fabsf(x); }
inline float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline double rsqrt(double x) { return 1 / __builtin_sqrt(x); }
// Unlike C's, these put -0 below +0.
inline double fmin(double x, double y) {
  return y != y || x < y || (x == y && __builtin_signbit(x)) ? x : y;
}
inline double fmax(double x, double y) { return -fmin(-x, -y); }

namespace host_gpu {

template <class Signature>
struct Exported;

template <class... Parameters>
struct Exported<void(Parameters...)> {
  template <auto kKernel>
  static void run(void* const* next) {
    struct Call {
      explicit Call(const Parameters&... parameters) { kKernel(parameters...); }
    };
    // Unlike a function's arguments, what stands in braces is evaluated from left to right.
    Call{*static_cast<const Parameters*>(*next++)...};
  }

  static constexpr u32 kSizes[] = {sizeof(Parameters)..., 0};
};

}  // namespace host_gpu

#define HOST_GPU_EXPORT_KERNEL(name)                                              \
  extern "C" [[gnu::visibility("default")]] const host_gpu::Entry host_gpu_entry{ \
      host_gpu::Exported<decltype(name)>::run<name>, host_gpu::Exported<decltype(name)>::kSizes};
