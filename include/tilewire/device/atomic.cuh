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

}  // namespace tilewire::device
