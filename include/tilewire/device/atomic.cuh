#pragma once

#include "tilewire/device/array.cuh"
#include "tilewire/device/numeric.cuh"

/// Read-modify-write operations on typed elements. Each returns the old value.
namespace tilewire::device {

template <Order kOrder, Scope kScope, class T>
TILEWIRE_DEVICE T compare_and_swap(T* address, T expected, T desired) {
  auto* word = reinterpret_cast<WordFor<T>*>(address);
  return from_word<T>(
      compare_and_swap_word<kOrder, kScope>(word, to_word(expected), to_word(desired)));
}

template <Atomic kAtomic, Order kOrder, Scope kScope, class T>
TILEWIRE_DEVICE T atomic(T* address, T operand) {
  if constexpr (kAtomic == Atomic::add_bf16 && !kHasBf16Atomics) {
    T old = load<Order::relaxed, kScope>(address);
    for (;;) {
      const T seen = compare_and_swap<kOrder, kScope>(address, old, op::add(old, operand));
      if (seen.bits == old.bits) return old;
      old = seen;
    }
  } else {
    return from_word<T>(atomic_word<kAtomic, kOrder, kScope>(reinterpret_cast<WordFor<T>*>(address),
                                                             to_word(operand)));
  }
}

/// For integers of 32 and 64 bits, f16, bf16, float and double.
template <Order kOrder = Order::relaxed, Scope kScope = Scope::system, class T>
TILEWIRE_DEVICE T atomic_add(T* address, T operand) {
  constexpr Atomic kAdd = Integer<T>     ? Atomic::add
                          : Same<T, f16> ? Atomic::add_f16
                          : Half<T>      ? Atomic::add_bf16
                                         : Atomic::add_float;
  return atomic<kAdd, kOrder, kScope>(address, operand);
}

}  // namespace tilewire::device
