#pragma once

#include "tilewire/device/abi.h"

/// sm_90a: editing a tensor map on the device. A map in global memory is named by a pointer, and
/// one in shared memory by its `u32` address, a multiple of 128. Axis 0 is the innermost.
namespace tilewire::device {

#define TILEWIRE_REPLACE(field, type, operands, ...)                                          \
  if constexpr (sizeof(Map) == 4) {                                                           \
    asm volatile("tensormap.replace.tile." field ".shared::cta.b1024" type " [%0], " operands \
                 ";" ::"r"(map),                                                              \
                 __VA_ARGS__                                                                  \
                 : "memory");                                                                 \
  } else {                                                                                    \
    asm volatile("tensormap.replace.tile." field ".global.b1024" type " [%0], " operands      \
                 ";" ::"l"(map),                                                              \
                 __VA_ARGS__                                                                  \
                 : "memory");                                                                 \
  }

template <class Map>
TILEWIRE_DEVICE void replace_address(Map map, u64 address) {
  TILEWIRE_REPLACE("global_address", ".b64", "%1", "l"(address))
}

template <int kAxis, class Map>
TILEWIRE_DEVICE void replace_extent(Map map, u32 extent) {
  TILEWIRE_REPLACE("global_dim", ".b32", "%1, %2", "n"(kAxis), "r"(extent))
}

/// For the axes from 1 on.
template <int kAxis, class Map>
TILEWIRE_DEVICE void replace_stride(Map map, u64 bytes) {
  TILEWIRE_REPLACE("global_stride", ".b64", "%1, %2", "n"(kAxis - 1), "l"(bytes))
}

#undef TILEWIRE_REPLACE

/// Follows this thread's edits of a map in global memory.
TILEWIRE_DEVICE void release_map(TensorMap*) {
  asm volatile("fence.proxy.tensormap::generic.release.gpu;" ::: "memory");
}

/// Copies a map out of shared memory and releases it. The whole warp calls it.
TILEWIRE_DEVICE void release_map(TensorMap* destination, u32 source) {
  asm volatile(
      "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned "
      "[%0], [%1], 128;" ::"l"(destination),
      "r"(source)
      : "memory");
}

/// Precedes this thread's TMA operations through a map that was released.
TILEWIRE_DEVICE void acquire_map(const TensorMap* map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(map) : "memory");
}

}  // namespace tilewire::device
