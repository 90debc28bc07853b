#pragma once

#include <limits>

#ifdef __F16C__
#include <immintrin.h>
#endif

#include "cpu/simd/loop_forms.h"
#include "cpu/simd/vector_math.h"
#include "cpu/simd/vector_matrix.h"

// The contents of a `VectorLoops`, as plain C++ that the compiler vectorises for whichever
// instruction set the including file is built for. For the linkage, see loop_forms.h.
namespace tilewire::cpu {
namespace {

using ir::OpCode;

template <class T>
constexpr bool kIsFloat = std::is_floating_point_v<T>;

/// Where the sign makes no difference, signed integers share the loops of unsigned ones, whose
/// arithmetic wraps.
template <class T>
using Wrapping = std::conditional_t<kIsFloat<T>, T, Bits<T>>;

template <class T>
struct Element {
  /// Keeps small unsigned types from being promoted to `int`, which could overflow.
  using Wide = decltype(T{} + 0U);
  static constexpr unsigned kShiftMask = 8 * sizeof(T) - 1;

  static T neg(T x) { return -x; }
  static T add(T x, T y) { return x + y; }
  static T sub(T x, T y) { return x - y; }
  static T mul(T x, T y) { return Wide{x} * y; }
  static T div(T x, T y) { return x / y; }
  static T bit_not(T x) { return ~x; }
  static T bit_and(T x, T y) { return x & y; }
  static T bit_or(T x, T y) { return x | y; }
  static T bit_xor(T x, T y) { return x ^ y; }
  static T shl(T x, T y) { return Wide{x} << (y & kShiftMask); }
  static T shr(T x, T y) { return x >> (y & kShiftMask); }
  static T select(u8 condition, T x, T y) { return condition != 0 ? x : y; }
  static u8 lt(T x, T y) { return x < y; }
  static u8 le(T x, T y) { return x <= y; }
  static u8 eq(T x, T y) { return x == y; }
  static u8 ne(T x, T y) { return x != y; }
  static u8 isnan(T x) { return x != x; }
  static u8 is_zero(T x) { return x == 0; }
  static u8 is_not_zero(T x) { return x != 0; }

  static T abs(T x) {
    if constexpr (kIsFloat<T>) {
      return from_bits<T>(bits_of(x) & ~bits_of(-T{0}));
    } else {
      return x > 0 || std::is_unsigned_v<T> ? x : static_cast<T>(0 - bits_of(x));
    }
  }

  // Of two zeros the negative one is the less. Each line is one vector instruction or two.
  template <bool kGreatest, bool kPropagateNan = false>
  static T extreme(T x, T y) {
    const T or_y = (kGreatest ? x > y : x < y) ? x : y;
    if constexpr (kIsFloat<T>) {
      const T or_x = (kGreatest ? y > x : y < x) ? y : x;
      T result =
          from_bits<T>(kGreatest ? bits_of(or_x) & bits_of(or_y) : bits_of(or_x) | bits_of(or_y));
      result = x != x ? (kPropagateNan ? x : y) : result;
      return y != y ? (kPropagateNan ? y : x) : result;
    }
    return or_y;
  }

#define TILEWIRE_BUILTIN(name, ...)                                  \
  (sizeof(T) == 4 ? static_cast<T>(__builtin_##name##f(__VA_ARGS__)) \
                  : static_cast<T>(__builtin_##name(__VA_ARGS__)))
  static T floor(T x) { return TILEWIRE_BUILTIN(floor, x); }
  static T ceil(T x) { return TILEWIRE_BUILTIN(ceil, x); }
  static T sqrt(T x) { return TILEWIRE_BUILTIN(sqrt, x); }
  static T fma(T x, T y, T z) { return TILEWIRE_BUILTIN(fma, x, y, z); }
#undef TILEWIRE_BUILTIN
  static T rsqrt(T x) { return 1 / sqrt(x); }

  /// A float that an integer cannot hold saturates, and NaN gives zero. A narrow integer takes
  /// the low bits of the int32.
  template <class To>
  static To convert(T x) {
    if constexpr (kIsFloat<T> && sizeof(To) < 4) {
      return static_cast<To>(convert<i32>(x));
    } else if constexpr (kIsFloat<T> && !kIsFloat<To>) {
      constexpr To kLeast = std::numeric_limits<To>::min();
      constexpr To kGreatest = std::numeric_limits<To>::max();
      constexpr T kTooGreat = static_cast<T>(kGreatest / 2 + 1) * 2;  // NOLINT(*-integer-division)
      const T raised = x < static_cast<T>(kLeast) ? static_cast<T>(kLeast) : x;
      const auto truncated = static_cast<To>(raised < kTooGreat ? raised : 0);
      return x >= kTooGreat ? kGreatest : truncated;
    } else {
      return static_cast<To>(x);
    }
  }
};

template <class T>
Loop comparison_loop(ir::Compare compare) {
  switch (compare) {
    case ir::Compare::lt: return kLoop<Element<T>::lt>;
    case ir::Compare::le: return kLoop<Element<T>::le>;
    case ir::Compare::eq: return kLoop<Element<Wrapping<T>>::eq>;
    case ir::Compare::ne: return kLoop<Element<Wrapping<T>>::ne>;
    default: return nullptr;
  }
}

template <class T>
Loop integer_loop(Operation operation) {
  using Unsigned = Element<Bits<T>>;
  switch (operation.code) {
    case OpCode::bit_not:
      return operation.dtype == DType::bool_ ? kLoop<Element<u8>::is_zero>
                                             : kLoop<Unsigned::bit_not>;
    case OpCode::bit_and: return kLoop<Unsigned::bit_and>;
    case OpCode::bit_or: return kLoop<Unsigned::bit_or>;
    case OpCode::bit_xor: return kLoop<Unsigned::bit_xor>;
    case OpCode::shl: return kLoop<Unsigned::shl>;
    case OpCode::shr: return kLoop<Element<T>::shr>;
    default: return nullptr;
  }
}

template <class T>
Loop float_loop(Operation operation) {
  constexpr bool kSingle = std::is_same_v<T, float>;
  switch (operation.code) {
    case OpCode::isnan: return kLoop<Element<T>::isnan>;
    case OpCode::floor: return kLoop<Element<T>::floor>;
    case OpCode::ceil: return kLoop<Element<T>::ceil>;
    case OpCode::sqrt: return kLoop<Element<T>::sqrt>;
    case OpCode::rsqrt: return kLoop<Element<T>::rsqrt>;
    case OpCode::div: return kLoop<Element<T>::div>;
    case OpCode::fma: return kLoop<Element<T>::fma>;
    case OpCode::exp: return kSingle ? kLoop<exp_f32> : nullptr;
    case OpCode::exp2: return kSingle ? kLoop<exp2_f32> : nullptr;
    case OpCode::log: return kSingle ? kLoop<log_f32> : nullptr;
    case OpCode::log2: return kSingle ? kLoop<log2_f32> : nullptr;
    case OpCode::tanh: return kSingle ? kLoop<tanh_f32> : nullptr;
    default: return nullptr;
  }
}

template <class T, bool kGreatest>
Loop extreme_loop(bool propagate_nan) {
  return propagate_nan ? kLoop<Element<T>::template extreme<kGreatest, kIsFloat<T>>>
                       : kLoop<Element<T>::template extreme<kGreatest>>;
}

inline Loop find_elementwise(Operation operation) {
  return for_native_type(operation.dtype, [operation]<class T>(T) -> Loop {
    switch (operation.code) {
      case OpCode::neg: return kLoop<Element<Wrapping<T>>::neg>;
      case OpCode::add: return kLoop<Element<Wrapping<T>>::add>;
      case OpCode::sub: return kLoop<Element<Wrapping<T>>::sub>;
      case OpCode::mul: return kLoop<Element<Wrapping<T>>::mul>;
      case OpCode::abs: return kLoop<Element<T>::abs>;
      case OpCode::min: return extreme_loop<T, false>(operation.propagate_nan);
      case OpCode::max: return extreme_loop<T, true>(operation.propagate_nan);
      case OpCode::compare: return comparison_loop<T>(operation.compare);
      case OpCode::select: return kLoop<Element<Bits<T>>::select>;
      default:
        if constexpr (kIsFloat<T>) {
          return float_loop<T>(operation);
        } else {
          return integer_loop<T>(operation);
        }
    }
  });
}

#ifdef __F16C__
// The compiler does not find these two instructions by itself.
inline void to_float16(void* out, const void* in, const void*, const void*, std::size_t count) {
  if (count < 8) return kLoop<Float16::encode>(out, in, nullptr, nullptr, count);
  for (std::size_t i = 0; i < count / 8; ++i) {
    const __m256 wide = _mm256_loadu_ps(static_cast<const float*>(in) + 8 * i);
    _mm_storeu_si128(static_cast<__m128i_u*>(out) + i,
                     _mm256_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT));
  }
}

inline void from_float16(void* out, const void* in, const void*, const void*, std::size_t count) {
  if (count < 8) return kLoop<Float16::decode>(out, in, nullptr, nullptr, count);
  for (std::size_t i = 0; i < count / 8; ++i) {
    const __m128i narrow = _mm_loadu_si128(static_cast<const __m128i_u*>(in) + i);
    _mm256_storeu_ps(static_cast<float*>(out) + 8 * i, _mm256_cvtph_ps(narrow));
  }
}
#else
constexpr Loop to_float16 = kLoop<Float16::encode>;
constexpr Loop from_float16 = kLoop<Float16::decode>;
#endif

inline Loop narrow_float_loop(DType narrow, bool encode) {
  switch (narrow) {
    case DType::float16: return encode ? to_float16 : from_float16;
    case DType::bfloat16: return encode ? kLoop<to_bfloat16> : kLoop<from_bfloat16>;
    case DType::tfloat32: return encode ? kLoop<to_tfloat32> : kLoop<from_tfloat32>;
    case DType::float8_e4m3fn:
      return encode ? kLoop<Float8E4M3::encode> : kLoop<Float8E4M3::decode>;
    case DType::float8_e5m2: return encode ? kLoop<Float8E5M2::encode> : kLoop<Float8E5M2::decode>;
    default: return nullptr;
  }
}

inline Loop find_conversion(DType from, DType to) {
  if (from == DType::float32 && narrow_float_loop(to, true)) return narrow_float_loop(to, true);
  if (to == DType::float32 && narrow_float_loop(from, false)) return narrow_float_loop(from, false);
  return for_native_type(from, [to]<class From>(From) -> Loop {
    if (to == DType::bool_) return kLoop<Element<Wrapping<From>>::is_not_zero>;
    return for_native_type(to, []<class To>(To) -> Loop {
      if constexpr (kIsFloat<From> || kIsFloat<To>) {
        return kLoop<Element<From>::template convert<To>>;
      } else {
        using Source = std::conditional_t<sizeof(To) <= sizeof(From), Bits<From>, From>;
        return kLoop<Element<Source>::template convert<Bits<To>>>;
      }
    });
  });
}

/// Folds the upper half of a row onto the lower until one element is left.
template <auto f>
[[gnu::flatten]] void fold_rows(void* out, const void* in, void* scratch, std::size_t rows,
                                std::size_t length) {
  auto* const partial = static_cast<float*>(scratch);
  for (std::size_t row = 0; row < rows; ++row) {
    const float* rest = static_cast<const float*>(in) + row * length;
    for (std::size_t half = length / 2; half >= 16; half /= 2) {
      kLoop<f>(partial, rest, rest + half, nullptr, half / 16 * 16);
      rest = partial;
    }
    float last[8];
    kLoop<f>(last, rest, rest + 8, nullptr, 8);
    kLoop<f>(last, last, last + 4, nullptr, 4);
    static_cast<float*>(out)[row] = f(f(last[0], last[2]), f(last[1], last[3]));
  }
}

inline FoldLoop find_fold(Operation operation) {
  if (operation.dtype != DType::float32 || operation.propagate_nan) return nullptr;
  switch (operation.code) {
    case OpCode::add: return fold_rows<Element<float>::add>;
    case OpCode::min: return fold_rows<Element<float>::extreme<false>>;
    case OpCode::max: return fold_rows<Element<float>::extreme<true>>;
    default: return nullptr;
  }
}

template <class T>
void repeat(void* out, const void* in, const void*, const void*, std::size_t count) {
  const T element = *static_cast<const T*>(in);
  for (std::size_t i = 0; i < count; ++i) static_cast<T*>(out)[i] = element;
}

inline Loop find_repetition(int width) {
  if (width == 1) return repeat<u8>;
  if (width == 2) return repeat<u16>;
  return width == 4 ? repeat<u32> : repeat<u64>;
}

constexpr VectorLoops vector_loops_named(std::string_view name) {
  return {name,        find_elementwise, find_conversion,       find_fold,
          find_matrix, find_repetition,  kLoop<flush_subnormal>};
}

}  // namespace
}  // namespace tilewire::cpu
