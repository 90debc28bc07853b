#pragma once

#include "tilewire/device/numeric_types.cuh"
#include "tilewire/device/ptx/memory.cuh"

/// sm_90, behind an NVSwitch: accesses to a multicast address, which stands for a copy on each of
/// several GPUs. No other instruction may use such an address. They move 4, 8 or 16 bytes, and have
/// system scope. Only floats of 16 and 32 bits come several to an access.
namespace tilewire::device {

namespace detail {

template <Reduction>
inline constexpr char kReduction[] = ".add";
#define TILEWIRE_NAME(table, key, text) \
  template <>                           \
  inline constexpr char table<key>[] = text
TILEWIRE_NAME(kReduction, Reduction::min, ".min");
TILEWIRE_NAME(kReduction, Reduction::max, ".max");
TILEWIRE_NAME(kReduction, Reduction::bit_and, ".and");
TILEWIRE_NAME(kReduction, Reduction::bit_or, ".or");
TILEWIRE_NAME(kReduction, Reduction::bit_xor, ".xor");

template <class T>
inline constexpr char kElement[] = ".b32";
TILEWIRE_NAME(kElement, Bits<8>, ".b64");
TILEWIRE_NAME(kElement, u32, ".u32");
TILEWIRE_NAME(kElement, i32, ".s32");
TILEWIRE_NAME(kElement, u64, ".u64");
TILEWIRE_NAME(kElement, i64, ".s64");
TILEWIRE_NAME(kElement, f16, ".f16x2");
TILEWIRE_NAME(kElement, bf16, ".bf16x2");
TILEWIRE_NAME(kElement, float, ".f32");
TILEWIRE_NAME(kElement, double, ".f64");

template <bool kWidens>
inline constexpr char kAccumulator[] = "";
TILEWIRE_NAME(kAccumulator, true, ".acc::f32");
#undef TILEWIRE_NAME

/// The type under which the instructions know this reduction of `T`.
template <Reduction kHow, class T>
using Spelled = Choose<(kHow >= Reduction::bit_and), Bits<sizeof(T)>,
                       Choose<kHow == Reduction::sum && Same<T, i64>, u64, T>>;

}  // namespace detail

/// Writes every copy. `kOrder` is relaxed or release.
template <Order kOrder, int kBytes>
TILEWIRE_DEVICE void multimem_store(void* address, const Bits<kBytes>& bits) {
  const u32* w = bits.words;
  if constexpr (kBytes == 4) {
    asm volatile("multimem.st%2.sys.global.b32 [%0], %1;" ::"l"(address), "r"(w[0]),
                 "C"(detail::kOrder<kOrder>)
                 : "memory");
  } else if constexpr (kBytes == 8) {
    asm volatile("multimem.st%2.sys.global.b64 [%0], %1;" ::"l"(address), "l"(bit_cast<u64>(bits)),
                 "C"(detail::kOrder<kOrder>)
                 : "memory");
  } else {
    // There is no form with two 64-bit words. ptxas makes the same instruction of this one.
    asm volatile("multimem.st%5.sys.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address),
                 "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "C"(detail::kOrder<kOrder>)
                 : "memory");
  }
}

/// Combines all copies, in an order that the switch chooses; 16-bit floats add in float. There is
/// no product, and `float` and `double` have only the sum.
template <Reduction kHow, class T, int kBytes>
TILEWIRE_DEVICE Bits<kBytes> multimem_load(const void* address) {
  static_assert(kHow != Reduction::prod);
  Bits<kBytes> bits;
  u32* w = bits.words;
#define TILEWIRE_LOAD(text, ...)                                                 \
  asm volatile("multimem.ld_reduce.relaxed.sys.global" text:__VA_ARGS__          \
               : "l"(address), "C"(detail::kReduction<kHow>),                    \
                 "C"(detail::kAccumulator<(Half<T> && kHow == Reduction::sum)>), \
                 "C"(detail::kElement<detail::Spelled<kHow, T>>)                 \
               : "memory")
  if constexpr (sizeof(T) == 8) {
    u64 word;
    TILEWIRE_LOAD("%2%3%4 %0, [%1];", "=l"(word));
    bits = bit_cast<Bits<kBytes>>(word);
  } else if constexpr (kBytes == 4) {
    TILEWIRE_LOAD("%2%3%4 %0, [%1];", "=r"(w[0]));
  } else if constexpr (kBytes == 8) {
    TILEWIRE_LOAD("%3%4.v2%5 {%0, %1}, [%2];", "=r"(w[0]), "=r"(w[1]));
  } else {
    TILEWIRE_LOAD("%5%6.v4%7 {%0, %1, %2, %3}, [%4];", "=r"(w[0]), "=r"(w[1]), "=r"(w[2]),
                  "=r"(w[3]));
  }
#undef TILEWIRE_LOAD
  return bits;
}

/// Combines 4 or 8 bytes into every copy, atomically in each. Floats have only the sum.
template <Reduction kHow, class T, Order kOrder, int kBytes>
TILEWIRE_DEVICE void multimem_update(void* address, const Bits<kBytes>& bits) {
  static_assert(kHow != Reduction::prod && kBytes == (sizeof(T) == 8 ? 8 : 4));
#define TILEWIRE_UPDATE(operand)                                                  \
  asm volatile("multimem.red%2.sys.global%3%4 [%0], %1;" ::"l"(address), operand, \
               "C"(detail::kOrder<kOrder>), "C"(detail::kReduction<kHow>),        \
               "C"(detail::kElement<detail::Spelled<kHow, T>>)                    \
               : "memory")
  if constexpr (kBytes == 8) {
    TILEWIRE_UPDATE("l"(bit_cast<u64>(bits)));
  } else {
    TILEWIRE_UPDATE("r"(bits.words[0]));
  }
#undef TILEWIRE_UPDATE
}

/// Orders accesses through a multicast address with those through the copies' own addresses.
TILEWIRE_DEVICE void fence_aliases() { asm volatile("fence.proxy.alias;" ::: "memory"); }

}  // namespace tilewire::device
