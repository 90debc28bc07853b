#pragma once

#include "tilewire/device/ptx/memory.cuh"
#include "tilewire/device/reduction.cuh"

namespace tilewire::device {

template <Order kOrder, int kBytes>
void multimem_store(void* address, const Bits<kBytes>& bits) {
  static_assert(kBytes >= 4);
  for (u32 i = 0; void* copy = host_gpu::multicast_copy(address, kBytes, i); ++i) {
    if constexpr (kBytes == 16) {
      host_gpu::store_torn(copy, bit_cast<Line>(bits).words);
    } else {
      store_global(copy, bits);
    }
  }
}

template <Reduction kHow, class T, int kBytes>
Bits<kBytes> multimem_load(const void* address) {
  static_assert(kBytes >= 4 && (kBytes == sizeof(T) || Half<T> || Same<T, float>));
  Total<kHow, T, kBytes> total;
  for (u32 i = 0; void* copy = host_gpu::multicast_copy(address, kBytes, i); ++i)
    total.take(i == 0, load_global<kBytes>(copy));
  return total.bits();
}

template <Reduction kHow, class T, Order kOrder, int kBytes>
void multimem_update(void* address, const Bits<kBytes>& bits) {
  for (u32 i = 0; void* copy = host_gpu::multicast_copy(address, kBytes, i); ++i) {
    host_gpu::poll();
    Total<kHow, T, kBytes> total;
    total.take(true, load_global<kBytes>(copy));
    total.take(false, bits);
    store_global(copy, total.bits());
  }
}

inline void fence_aliases() {}

}  // namespace tilewire::device
