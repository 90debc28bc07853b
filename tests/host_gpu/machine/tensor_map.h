#pragma once

#include <vector>

#include "driver/types.h"
#include "host_gpu/instructions.h"

namespace host_gpu {

using tilewire::driver::MapType;

/// What the emulated driver writes into a `TensorMap`. Axis 0 is the innermost.
struct TiledMap {
  static constexpr u64 kMagic = 0x70'616d'6465'6c69;

  u64 magic = kMagic;
  u8* address = nullptr;
  u64 extents[5] = {};
  u64 stride_bytes[5] = {};  // of every axis, so the first is the element's size
  u16 box[5] = {};
  u16 rank = 0;
  u16 swizzle_bytes = 16;
  MapType type = MapType::uint8;
  enum class Fence : u8 { none, release, acquire } lacks = Fence::none;  // since a kernel edited it
};
static_assert(sizeof(TiledMap) <= sizeof(TensorMap));

/// Sixteen bytes of a box, the first `valid_bytes` of which lie inside the array.
struct BoxChunk {
  u32 shared = 0;
  u32 valid_bytes = 0;
  u8* global = nullptr;
  MapType type = MapType::uint8;
};

/// Where a TMA instruction's bytes are. Faults if it breaks one of TMA's rules.
std::vector<BoxChunk> locate_box(const TensorMap* map, const i32* at, int rank, u32 shared);

}  // namespace host_gpu
