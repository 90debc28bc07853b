#include "cpu/simd/loops.h"

#include <cmath>
#include <cstdlib>
#include <string>

#include "cpu/simd/loop_forms.h"
#include "tilewire/error.h"

namespace tilewire::cpu {
namespace {

using ir::OpCode;

/// A divisor of zero gives zero, and the least value over -1 wraps.
template <class T>
struct Division {
  static bool is_minus_one(T y) { return std::is_signed_v<T> && y == static_cast<T>(-1); }
  static T truncated(T x, T y) {
    if (y == 0) return 0;
    return is_minus_one(y) ? static_cast<T>(0 - bits_of(x)) : x / y;
  }
  static T remainder(T x, T y) { return y == 0 || is_minus_one(y) ? 0 : x % y; }
  static bool was_rounded_up(T x, T y) {
    const T rest = remainder(x, y);
    return rest != 0 && (rest > 0) != (y > 0);
  }

  static T floor(T x, T y) { return truncated(x, y) - was_rounded_up(x, y); }
  static T ceil(T x, T y) { return floor(x, y) + (remainder(x, y) != 0); }
  static T mod(T x, T y) { return remainder(x, y) + (was_rounded_up(x, y) ? y : 0); }
};

template <class T>
struct Library {
  static T exp(T x) { return std::exp(x); }
  static T exp2(T x) { return std::exp2(x); }
  static T log(T x) { return std::log(x); }
  static T log2(T x) { return std::log2(x); }
  static T sin(T x) { return std::sin(x); }
  static T cos(T x) { return std::cos(x); }
  static T tan(T x) { return std::tan(x); }
  static T sinh(T x) { return std::sinh(x); }
  static T cosh(T x) { return std::cosh(x); }
  static T tanh(T x) { return std::tanh(x); }
  // Most powers are squares, and a product is just as exact.
  static T pow(T x, T y) { return y == 2 ? x * x : std::pow(x, y); }
  static T powi(T x, i32 y) { return y == 2 ? x * x : static_cast<T>(std::pow(double{x}, y)); }
  static T atan2(T x, T y) { return std::atan2(x, y); }
  static T mod(T x, T y) {
    const T rest = std::fmod(x, y);
    if (rest == 0) return std::copysign(T{0}, y);
    return (rest < 0) != (y < 0) ? rest + y : rest;
  }
};

template <class T>
Loop scalar_loop(OpCode code) {
  if constexpr (std::is_floating_point_v<T>) {
    switch (code) {
      case OpCode::exp: return kLoop<Library<T>::exp>;
      case OpCode::exp2: return kLoop<Library<T>::exp2>;
      case OpCode::log: return kLoop<Library<T>::log>;
      case OpCode::log2: return kLoop<Library<T>::log2>;
      case OpCode::sin: return kLoop<Library<T>::sin>;
      case OpCode::cos: return kLoop<Library<T>::cos>;
      case OpCode::tan: return kLoop<Library<T>::tan>;
      case OpCode::sinh: return kLoop<Library<T>::sinh>;
      case OpCode::cosh: return kLoop<Library<T>::cosh>;
      case OpCode::tanh: return kLoop<Library<T>::tanh>;
      case OpCode::pow: return kLoop<Library<T>::pow>;
      case OpCode::powi: return kLoop<Library<T>::powi>;
      case OpCode::atan2: return kLoop<Library<T>::atan2>;
      case OpCode::mod: return kLoop<Library<T>::mod>;
      default: return nullptr;
    }
  } else {
    switch (code) {
      case OpCode::floordiv: return kLoop<Division<T>::floor>;
      case OpCode::ceildiv: return kLoop<Division<T>::ceil>;
      case OpCode::mod: return kLoop<Division<T>::mod>;
      default: return nullptr;
    }
  }
}

}  // namespace

const VectorLoops& vector_loops() {
  const char* setting = std::getenv("TILEWIRE_CPU_VECTORS");
  const std::string limit = setting != nullptr && *setting != 0 ? setting : "avx512";
  if (limit != "baseline" && limit != "avx2" && limit != "avx512") {
    throw Error(ErrorKind::argument_value,
                "TILEWIRE_CPU_VECTORS is '" + limit + "'; it must be baseline, avx2 or avx512");
  }
#ifdef __x86_64__
  // Every processor with these two also has F16C.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  if (avx512 && limit == "avx512") return kAvx512Loops;
  if (avx2 && limit != "baseline") return kAvx2Loops;
#endif
  return kBaselineLoops;
}

Loop elementwise_loop(const VectorLoops& vectors, Operation operation) {
  if (const Loop loop = vectors.elementwise(operation)) return loop;
  const auto scalar = [&]<class T>(T) { return scalar_loop<T>(operation.code); };
  if (const Loop loop = for_native_type(operation.dtype, scalar)) return loop;
  throw Error(ErrorKind::internal, "the CPU has no " + std::string(ir::info(operation.code).name) +
                                       " on " + std::string(name(operation.dtype)));
}

}  // namespace tilewire::cpu
