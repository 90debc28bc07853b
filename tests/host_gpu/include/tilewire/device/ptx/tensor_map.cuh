#pragma once

#include "host_gpu/instructions.h"

namespace tilewire::device {

using host_gpu::acquire_map;
using host_gpu::release_map;

template <class Map>
void replace_address(Map map, u64 address) {
  host_gpu::replace_in_map(map, host_gpu::MapField::address, 0, address);
}

template <int kAxis, class Map>
void replace_extent(Map map, u32 extent) {
  host_gpu::replace_in_map(map, host_gpu::MapField::extent, kAxis, extent);
}

template <int kAxis, class Map>
void replace_stride(Map map, u64 bytes) {
  host_gpu::replace_in_map(map, host_gpu::MapField::stride, kAxis, bytes);
}

}  // namespace tilewire::device
