#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cpu/simd/loops.h"

// Makes loops out of functions of single elements.
//
// Files that are compiled for different instruction sets include this header. All of it has
// internal linkage, so that the linker cannot hand one file's instructions to another.
namespace tilewire::cpu {
namespace {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using i32 = std::int32_t;

// An operand that overlaps the result does so element for element, which vectors respect.
#ifdef __clang__
#define TILEWIRE_INDEPENDENT_ITERATIONS _Pragma("clang loop vectorize(assume_safety)")
#else
#define TILEWIRE_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#endif

template <class F>
struct LoopForm;

template <class R, class A>
struct LoopForm<R (*)(A)> {
  template <auto f>
  [[gnu::flatten]] static void run(void* out, const void* a, const void*, const void*,
                                   std::size_t count) {
    TILEWIRE_INDEPENDENT_ITERATIONS
    for (std::size_t i = 0; i < count; ++i) {
      static_cast<R*>(out)[i] = f(static_cast<const A*>(a)[i]);
    }
  }
};

template <class R, class A, class B>
struct LoopForm<R (*)(A, B)> {
  template <auto f>
  [[gnu::flatten]] static void run(void* out, const void* a, const void* b, const void*,
                                   std::size_t count) {
    TILEWIRE_INDEPENDENT_ITERATIONS
    for (std::size_t i = 0; i < count; ++i) {
      static_cast<R*>(out)[i] = f(static_cast<const A*>(a)[i], static_cast<const B*>(b)[i]);
    }
  }
};

template <class R, class A, class B, class C>
struct LoopForm<R (*)(A, B, C)> {
  template <auto f>
  [[gnu::flatten]] static void run(void* out, const void* a, const void* b, const void* c,
                                   std::size_t count) {
    TILEWIRE_INDEPENDENT_ITERATIONS
    for (std::size_t i = 0; i < count; ++i) {
      static_cast<R*>(out)[i] =
          f(static_cast<const A*>(a)[i], static_cast<const B*>(b)[i], static_cast<const C*>(c)[i]);
    }
  }
};

template <auto f>
constexpr Loop kLoop = LoopForm<decltype(f)>::template run<f>;

/// `choose(T{})` for the C++ type of a native dtype, and null for any other. A `bool_` is a byte.
template <class Choose>
auto for_native_type(DType dtype, Choose choose) -> decltype(choose(u8{})) {
  switch (dtype) {
    case DType::int8: return choose(std::int8_t{});
    case DType::int16: return choose(std::int16_t{});
    case DType::int32: return choose(std::int32_t{});
    case DType::int64: return choose(std::int64_t{});
    case DType::bool_:
    case DType::uint8: return choose(u8{});
    case DType::uint16: return choose(u16{});
    case DType::uint32: return choose(u32{});
    case DType::uint64: return choose(u64{});
    case DType::float32: return choose(float{});
    case DType::float64: return choose(double{});
    default: return nullptr;
  }
}

/// The unsigned integer as wide as `T`.
template <class T>
using Bits = std::conditional_t<
    sizeof(T) == 1, u8,
    std::conditional_t<sizeof(T) == 2, u16, std::conditional_t<sizeof(T) == 4, u32, u64>>>;

template <class T>
Bits<T> bits_of(T x) {
  return __builtin_bit_cast(Bits<T>, x);
}

template <class T>
T from_bits(Bits<T> bits) {
  return __builtin_bit_cast(T, bits);
}

}  // namespace
}  // namespace tilewire::cpu
