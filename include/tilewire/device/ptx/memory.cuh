#pragma once

#include "tilewire/device/numeric_types.cuh"

/// Accesses to global and shared memory. Each needs an address that is a multiple of its size.
namespace tilewire::device {

enum class Order { weak, relaxed, acquire, release, acq_rel };
enum class Scope { none, block, device, system };

/// Up to 16 bytes that move in one access. Fewer than four lie in the low end of the word.
template <int kBytes>
struct Bits {
  u32 words[(kBytes + 3) / 4];
};

namespace detail {

// Names for the "C" constraint, which pastes a constant string into an instruction.
template <Scope>
inline constexpr char kScope[] = ".cta";
template <>
inline constexpr char kScope<Scope::device>[] = ".gpu";
template <>
inline constexpr char kScope<Scope::system>[] = ".sys";

template <Order>
inline constexpr char kOrder[] = ".relaxed";
template <>
inline constexpr char kOrder<Order::acquire>[] = ".acquire";
template <>
inline constexpr char kOrder<Order::release>[] = ".release";
template <>
inline constexpr char kOrder<Order::acq_rel>[] = ".acq_rel";

}  // namespace detail

/// Weak accesses, which the compiler may reorder, merge and drop. It must see for itself that an
/// address is global: `__builtin_assume(__isGlobal(address))` breaks NVVM 13.0 on some pointers.
template <int kBytes>
TILEWIRE_DEVICE Bits<kBytes> load_global(const void* address) {
  if constexpr (kBytes == 1) {
    return {{*static_cast<const u8*>(address)}};
  } else if constexpr (kBytes == 2) {
    return {{*static_cast<const u16*>(address)}};
  } else if constexpr (kBytes == 4) {
    return {{*static_cast<const u32*>(address)}};
  } else if constexpr (kBytes == 8) {
    const uint2 v = *static_cast<const uint2*>(address);
    return {{v.x, v.y}};
  } else {
    const uint4 v = *static_cast<const uint4*>(address);
    return {{v.x, v.y, v.z, v.w}};
  }
}

template <int kBytes>
TILEWIRE_DEVICE void store_global(void* address, const Bits<kBytes>& bits) {
  const u32* w = bits.words;
  if constexpr (kBytes == 1) {
    asm volatile("st.global.u8 [%0], %1;" ::"l"(address), "r"(w[0]) : "memory");
  } else if constexpr (kBytes == 2) {
    asm volatile("st.global.u16 [%0], %1;" ::"l"(address), "r"(w[0]) : "memory");
  } else if constexpr (kBytes == 4) {
    asm volatile("st.global.u32 [%0], %1;" ::"l"(address), "r"(w[0]) : "memory");
  } else if constexpr (kBytes == 8) {
    asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(address), "r"(w[0]), "r"(w[1])
                 : "memory");
  } else {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(w[0]), "r"(w[1]),
                 "r"(w[2]), "r"(w[3])
                 : "memory");
  }
}

/// For data that is touched once: its lines are the first that the caches evict.
TILEWIRE_DEVICE Bits<16> load_streaming(const void* address) {
  Bits<16> bits;
  u32* w = bits.words;
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
               : "l"(address)
               : "memory");
  return bits;
}

TILEWIRE_DEVICE void store_streaming(void* address, const Bits<16>& bits) {
  const u32* w = bits.words;
  asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(w[0]), "r"(w[1]),
               "r"(w[2]), "r"(w[3])
               : "memory");
}

template <int kBytes>
TILEWIRE_DEVICE Bits<kBytes> load_shared(u32 address) {
  Bits<kBytes> bits;
  u32* w = bits.words;
  if constexpr (kBytes == 1) {
    asm volatile("ld.shared.u8 %0, [%1];" : "=r"(w[0]) : "r"(address) : "memory");
  } else if constexpr (kBytes == 2) {
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(w[0]) : "r"(address) : "memory");
  } else if constexpr (kBytes == 4) {
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(w[0]) : "r"(address) : "memory");
  } else if constexpr (kBytes == 8) {
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
                 : "=r"(w[0]), "=r"(w[1])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(address)
                 : "memory");
  }
  return bits;
}

template <int kBytes>
TILEWIRE_DEVICE void store_shared(u32 address, const Bits<kBytes>& bits) {
  const u32* w = bits.words;
  if constexpr (kBytes == 1) {
    asm volatile("st.shared.u8 [%0], %1;" ::"r"(address), "r"(w[0]) : "memory");
  } else if constexpr (kBytes == 2) {
    asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "r"(w[0]) : "memory");
  } else if constexpr (kBytes == 4) {
    asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(w[0]) : "memory");
  } else if constexpr (kBytes == 8) {
    asm volatile("st.shared.v2.u32 [%0], {%1, %2};" ::"r"(address), "r"(w[0]), "r"(w[1])
                 : "memory");
  } else {
    asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(w[0]), "r"(w[1]),
                 "r"(w[2]), "r"(w[3])
                 : "memory");
  }
}

/// A word of shared memory that threads may read and write at the same time.
TILEWIRE_DEVICE u32 load_shared_relaxed(u32 address) {
  u32 word;
  asm volatile("ld.relaxed.cta.shared.u32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

TILEWIRE_DEVICE void store_shared_relaxed(u32 address, u32 word) {
  asm volatile("st.relaxed.cta.shared.u32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

/// `ldmatrix.x4` and `stmatrix.x4` (sm_90) on 16-bit elements: lane l names row l % 8 of matrix
/// l / 8, and word m belongs to matrix m.
template <bool kTransposed>
TILEWIRE_DEVICE Bits<16> load_matrices(u32 row_address) {
  Bits<16> bits;
  u32* w = bits.words;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(row_address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(row_address)
                 : "memory");
  }
  return bits;
}

template <bool kTransposed>
TILEWIRE_DEVICE void store_matrices(u32 row_address, const Bits<16>& bits) {
  const u32* w = bits.words;
  if constexpr (kTransposed) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
        "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
        : "memory");
  } else {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
        "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
        : "memory");
  }
}

/// Atomic loads and stores of 1, 2, 4 or 8 bytes, held in the low end of a `u64`.
template <int kBytes, Order kOrder, Scope kScope>
TILEWIRE_DEVICE u64 load_ordered(const void* address) {
#define TILEWIRE_LOAD(type, constraint)                                                 \
  asm volatile("ld%2%3.global" type " %0, [%1];"                                        \
               : constraint(value)                                                      \
               : "l"(address), "C"(detail::kOrder<kOrder>), "C"(detail::kScope<kScope>) \
               : "memory")
  if constexpr (kBytes == 8) {
    u64 value;
    TILEWIRE_LOAD(".u64", "=l");
    return value;
  } else {
    u32 value;
    if constexpr (kBytes == 1) TILEWIRE_LOAD(".u8", "=r");
    if constexpr (kBytes == 2) TILEWIRE_LOAD(".u16", "=r");
    if constexpr (kBytes == 4) TILEWIRE_LOAD(".u32", "=r");
    return value;
  }
#undef TILEWIRE_LOAD
}

template <int kBytes, Order kOrder, Scope kScope>
TILEWIRE_DEVICE void store_ordered(void* address, u64 value) {
#define TILEWIRE_STORE(type, operand)                                     \
  asm volatile("st%2%3.global" type " [%0], %1;" ::"l"(address), operand, \
               "C"(detail::kOrder<kOrder>), "C"(detail::kScope<kScope>)   \
               : "memory")
  if constexpr (kBytes == 1) TILEWIRE_STORE(".u8", "r"(static_cast<u32>(value)));
  if constexpr (kBytes == 2) TILEWIRE_STORE(".u16", "r"(static_cast<u32>(value)));
  if constexpr (kBytes == 4) TILEWIRE_STORE(".u32", "r"(static_cast<u32>(value)));
  if constexpr (kBytes == 8) TILEWIRE_STORE(".u64", "l"(value));
#undef TILEWIRE_STORE
}

/// Two 64-bit words that move in one access. Each is atomic, but the pair is not.
struct alignas(16) Line {
  u64 words[2];
};

template <Order kOrder, Scope kScope>
TILEWIRE_DEVICE Line load_line(const Line* address) {
  Line line;
  asm volatile("ld%3%4.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(line.words[0]), "=l"(line.words[1])
               : "l"(address), "C"(detail::kOrder<kOrder>), "C"(detail::kScope<kScope>)
               : "memory");
  return line;
}

template <Order kOrder, Scope kScope>
TILEWIRE_DEVICE void store_line(Line* address, const Line& line) {
  asm volatile("st%3%4.global.v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(line.words[0]),
               "l"(line.words[1]), "C"(detail::kOrder<kOrder>), "C"(detail::kScope<kScope>)
               : "memory");
}

/// Keeps the compiler from using a loaded line, and so from waiting for it, before this point.
TILEWIRE_DEVICE void pin_line(Line& line) {
  asm volatile("" : "+l"(line.words[0]), "+l"(line.words[1]));
}

/// Leaves zeros and returns what was there, or unless `takes` only returns zeros. It is relaxed.
/// Behind a branch in place of the predicate, ptxas would wait for each before it starts the next.
template <Scope kScope>
TILEWIRE_DEVICE Line take_line(Line* address, bool takes) {
  Line line{};
#if __CUDA_ARCH__ >= 900
#define TILEWIRE_EXCHANGE                                                               \
  ".reg .b128 both; mov.b128 both, {%0, %1}; @p atom.relaxed%4.global.exch.b128 both, " \
  "[%2], both; mov.b128 {%0, %1}, both;"
#else
#define TILEWIRE_EXCHANGE                           \
  "@p atom.relaxed%4.global.exch.b64 %0, [%2], 0; " \
  "@p atom.relaxed%4.global.exch.b64 %1, [%2 + 8], 0;"
#endif
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; " TILEWIRE_EXCHANGE " }"
               : "+l"(line.words[0]), "+l"(line.words[1])
               : "l"(address), "r"(static_cast<u32>(takes)), "C"(detail::kScope<kScope>)
               : "memory");
#undef TILEWIRE_EXCHANGE
  return line;
}

/// The relaxed store of a line that `take_line` races with. The memory model orders two accesses to
/// one place only if they have the same size.
template <Scope kScope>
TILEWIRE_DEVICE void give_line(Line* address, const Line& line) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .b128 both; mov.b128 both, {%1, %2}; st.relaxed%3.global.b128 [%0], both; }" ::"l"(
          address),
      "l"(line.words[0]), "l"(line.words[1]), "C"(detail::kScope<kScope>)
      : "memory");
#else
  store_line<Order::relaxed, kScope>(address, line);
#endif
}

/// The read-modify-write instructions. The unsuffixed ones work on 32 or 64 bits.
enum class Atomic {
  add,
  exchange,
  min_signed,
  max_signed,
  min_unsigned,
  max_unsigned,
  bit_and,
  bit_or,
  bit_xor,
  add_float,  // float or double
  add_f16,
  add_bf16,   // sm_90
  increment,  // 32 bits: adds 1, but gives 0 where the old value is the operand or more
};

namespace detail {

template <Atomic>
inline constexpr char kAtomic[] = ".add.u";
#define TILEWIRE_NAME(atomic, text) \
  template <>                       \
  inline constexpr char kAtomic<Atomic::atomic>[] = text
TILEWIRE_NAME(exchange, ".exch.b");
TILEWIRE_NAME(min_signed, ".min.s");
TILEWIRE_NAME(max_signed, ".max.s");
TILEWIRE_NAME(min_unsigned, ".min.u");
TILEWIRE_NAME(max_unsigned, ".max.u");
TILEWIRE_NAME(bit_and, ".and.b");
TILEWIRE_NAME(bit_or, ".or.b");
TILEWIRE_NAME(bit_xor, ".xor.b");
TILEWIRE_NAME(add_float, ".add.f");
TILEWIRE_NAME(add_f16, ".add.noftz.f");
TILEWIRE_NAME(add_bf16, ".add.noftz.bf");
TILEWIRE_NAME(increment, ".inc.u");
#undef TILEWIRE_NAME

}  // namespace detail

/// Returns the old bits. `Word` is u16, u32 or u64.
template <Atomic kAtomic, Order kOrder, Scope kScope, class Word>
TILEWIRE_DEVICE Word atomic_word(Word* address, Word operand) {
  Word old;
#define TILEWIRE_ATOMIC(bits, constraint)                                              \
  asm volatile("atom%3%4.global%5%6 %0, [%1], %2;"                                     \
               : "=" constraint(old)                                                   \
               : "l"(address), constraint(operand), "C"(detail::kOrder<kOrder>),       \
                 "C"(detail::kScope<kScope>), "C"(detail::kAtomic<kAtomic>), "n"(bits) \
               : "memory")
  if constexpr (sizeof(Word) == 2) TILEWIRE_ATOMIC(16, "h");
  if constexpr (sizeof(Word) == 4) TILEWIRE_ATOMIC(32, "r");
  if constexpr (sizeof(Word) == 8) TILEWIRE_ATOMIC(64, "l");
#undef TILEWIRE_ATOMIC
  return old;
}

template <Order kOrder, Scope kScope, class Word>
TILEWIRE_DEVICE Word compare_and_swap_word(Word* address, Word expected, Word desired) {
  Word old;
#define TILEWIRE_CAS(type, constraint)                                    \
  asm volatile("atom%4%5.global.cas" type " %0, [%1], %2, %3;"            \
               : "=" constraint(old)                                      \
               : "l"(address), constraint(expected), constraint(desired), \
                 "C"(detail::kOrder<kOrder>), "C"(detail::kScope<kScope>) \
               : "memory")
  if constexpr (sizeof(Word) == 2) TILEWIRE_CAS(".b16", "h");
  if constexpr (sizeof(Word) == 4) TILEWIRE_CAS(".b32", "r");
  if constexpr (sizeof(Word) == 8) TILEWIRE_CAS(".b64", "l");
#undef TILEWIRE_CAS
  return old;
}

/// sm_90: adds 4, 8 or 16 bytes of f16, bf16 or float. It is relaxed, and atomic for each element.
template <class T, Scope kScope, int kBytes>
TILEWIRE_DEVICE void add_vector(void* address, const Bits<kBytes>& bits) {
  const u32* w = bits.words;
#define TILEWIRE_ADD(text, ...)                                                             \
  asm volatile("red.relaxed%1.global.add" text ::"l"(address), "C"(detail::kScope<kScope>), \
               __VA_ARGS__                                                                  \
               : "memory")
#define TILEWIRE_ADD_WORDS(head, type)                                                      \
  if constexpr (kBytes == 4) TILEWIRE_ADD(head type " [%0], %2;", "r"(w[0]));               \
  if constexpr (kBytes == 8)                                                                \
    TILEWIRE_ADD(head ".v2" type " [%0], {%2, %3};", "r"(w[0]), "r"(w[1]));                 \
  if constexpr (kBytes == 16)                                                               \
  TILEWIRE_ADD(head ".v4" type " [%0], {%2, %3, %4, %5};", "r"(w[0]), "r"(w[1]), "r"(w[2]), \
               "r"(w[3]))
  if constexpr (Same<T, float>) {
    TILEWIRE_ADD_WORDS("", ".f32");
  } else if constexpr (Same<T, f16>) {
    TILEWIRE_ADD_WORDS(".noftz", ".f16x2");
  } else {
    static_assert(Same<T, bf16>);
    TILEWIRE_ADD_WORDS(".noftz", ".bf16x2");
  }
#undef TILEWIRE_ADD_WORDS
#undef TILEWIRE_ADD
}

/// Whether `Atomic::add_bf16` exists.
inline constexpr bool kHasBf16Atomics = TILEWIRE_ARCH >= 900;

template <Scope kScope>
TILEWIRE_DEVICE void fence() {
  asm volatile("fence.acq_rel%0;" ::"C"(detail::kScope<kScope>) : "memory");
}

}  // namespace tilewire::device
