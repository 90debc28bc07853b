#pragma once

#include "host_gpu/instructions.h"
#include "tilewire/device/numeric_types.cuh"

namespace tilewire::device {

enum class Order { weak, relaxed, acquire, release, acq_rel };
enum class Scope { none, block, device, system };

template <int kBytes>
struct Bits {
  u32 words[(kBytes + 3) / 4];
};

template <int kBytes>
Bits<kBytes> load_global(const void* address) {
  Bits<kBytes> bits{};
  host_gpu::load_global(&bits, address, kBytes);
  return bits;
}

template <int kBytes>
void store_global(void* address, const Bits<kBytes>& bits) {
  host_gpu::store_global(address, &bits, kBytes);
}

inline Bits<16> load_streaming(const void* address) { return load_global<16>(address); }
inline void store_streaming(void* address, const Bits<16>& bits) { store_global(address, bits); }

template <int kBytes>
Bits<kBytes> load_shared(u32 address) {
  Bits<kBytes> bits{};
  host_gpu::load_shared(&bits, address, kBytes);
  return bits;
}

template <int kBytes>
void store_shared(u32 address, const Bits<kBytes>& bits) {
  host_gpu::store_shared(address, &bits, kBytes);
}

using host_gpu::load_shared_relaxed;
using host_gpu::store_shared_relaxed;

template <bool kTransposed>
Bits<16> load_matrices(u32 row_address) {
  Bits<16> bits;
  host_gpu::load_matrices(bits.words, row_address, kTransposed);
  return bits;
}

template <bool kTransposed>
void store_matrices(u32 row_address, const Bits<16>& bits) {
  host_gpu::store_matrices(row_address, bits.words, kTransposed);
}

// One host thread runs the whole device, so every order and scope holds by itself.

template <int kBytes, Order, Scope>
u64 load_ordered(const void* address) {
  host_gpu::poll();
  u64 value = 0;
  host_gpu::load_global(&value, address, kBytes);
  return value;
}

template <int kBytes, Order, Scope>
void store_ordered(void* address, u64 value) {
  host_gpu::poll();
  host_gpu::store_global(address, &value, kBytes);
}

struct alignas(16) Line {
  u64 words[2];
};

template <Order, Scope>
Line load_line(const Line* address) {
  Line line;
  host_gpu::poll();
  host_gpu::load_global(&line, address, sizeof line);
  return line;
}

template <Order, Scope>
void store_line(Line* address, const Line& line) {
  host_gpu::store_torn(address, line.words);
}

inline void pin_line(Line&) {}

template <Scope kScope>
Line take_line(Line* address, bool takes) {
  if (!takes) return {};
  const Line line = load_line<Order::relaxed, kScope>(address);
  const Line zeros{};
  host_gpu::store_global(address, &zeros, sizeof zeros);
  return line;
}

template <Scope kScope>
void give_line(Line* address, const Line& line) {
  store_line<Order::relaxed, kScope>(address, line);
}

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
  add_float,
  add_f16,
  add_bf16,
  increment,
};

template <Atomic kAtomic, class Word>
Word combine_words(Word old, Word operand) {
  constexpr Word kSign = Word(1) << (8 * sizeof(Word) - 1);
  if constexpr (kAtomic == Atomic::add) return old + operand;
  if constexpr (kAtomic == Atomic::exchange) return operand;
  if constexpr (kAtomic == Atomic::min_signed)
    return (old ^ kSign) < (operand ^ kSign) ? old : operand;
  if constexpr (kAtomic == Atomic::max_signed)
    return (old ^ kSign) > (operand ^ kSign) ? old : operand;
  if constexpr (kAtomic == Atomic::min_unsigned) return old < operand ? old : operand;
  if constexpr (kAtomic == Atomic::max_unsigned) return old > operand ? old : operand;
  if constexpr (kAtomic == Atomic::bit_and) return old & operand;
  if constexpr (kAtomic == Atomic::bit_or) return old | operand;
  if constexpr (kAtomic == Atomic::bit_xor) return old ^ operand;
  if constexpr (kAtomic == Atomic::increment) return old >= operand ? 0 : old + 1;
  if constexpr (kAtomic == Atomic::add_f16) {
    return host_gpu::fused_multiply_add(host_gpu::Input::f16, old, 0x3c00, operand);
  }
  if constexpr (kAtomic == Atomic::add_bf16) {
    return host_gpu::fused_multiply_add(host_gpu::Input::bf16, old, 0x3f80, operand);
  }
  if constexpr (kAtomic == Atomic::add_float && sizeof(Word) == 8) {
    return __builtin_bit_cast(
        Word, __builtin_bit_cast(double, old) + __builtin_bit_cast(double, operand));
  }
  if constexpr (kAtomic == Atomic::add_float && sizeof(Word) == 4) {
    // In global memory this one flushes subnormals.
    const auto flush = [](u32 bits) { return bits & 0x7f800000 ? bits : bits & kSign; };
    return flush(__builtin_bit_cast(
        Word, __builtin_bit_cast(float, flush(old)) + __builtin_bit_cast(float, flush(operand))));
  }
}

template <Atomic kAtomic, Order kOrder, Scope kScope, class Word>
Word atomic_word(Word* address, Word operand) {
  const Word old = load_ordered<sizeof(Word), kOrder, kScope>(address);
  const Word updated = combine_words<kAtomic>(old, operand);
  host_gpu::store_global(address, &updated, sizeof(Word));
  return old;
}

template <Order kOrder, Scope kScope, class Word>
Word compare_and_swap_word(Word* address, Word expected, Word desired) {
  const Word old = load_ordered<sizeof(Word), kOrder, kScope>(address);
  if (old == expected) host_gpu::store_global(address, &desired, sizeof(Word));
  return old;
}

template <class T, Scope kScope, int kBytes>
void add_vector(void* address, const Bits<kBytes>& bits) {
  using Word = Choose<Half<T>, u16, u32>;
  constexpr Atomic kAdd = Same<T, f16> ? Atomic::add_f16
                          : Half<T>    ? Atomic::add_bf16
                                       : Atomic::add_float;
  static_assert(kBytes >= 4 && __CUDA_ARCH__ >= 900);
  host_gpu::poll();
  Word words[kBytes / sizeof(T)];
  host_gpu::load_global(words, address, kBytes);
  for (u32 j = 0; j < kBytes / sizeof(T); ++j)
    words[j] = combine_words<kAdd>(words[j], reinterpret_cast<const Word*>(bits.words)[j]);
  host_gpu::store_global(address, words, kBytes);
}

inline constexpr bool kHasBf16Atomics = __CUDA_ARCH__ >= 900;

template <Scope>
void fence() {}

}  // namespace tilewire::device
