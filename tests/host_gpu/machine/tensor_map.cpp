#include "machine/tensor_map.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "machine/fault.h"
#include "machine/global_memory.h"
#include "machine/shared_memory.h"

namespace host_gpu {

std::vector<BoxChunk> locate_box(const TensorMap* opaque, const i32* at, int rank, u32 shared) {
  constexpr i64 kChunk = SharedMemory::kChunk;
  TiledMap map;
  std::memcpy(static_cast<void*>(&map), opaque, sizeof map);
  if (map.magic != TiledMap::kMagic) fault("TMA was given a tensor map that was never encoded");
  if (map.lacks != TiledMap::Fence::none)
    fault("TMA was given a tensor map that was edited, but not released and acquired since");
  if (map.rank != rank) fault(text("TMA of rank %d was given a map of rank %d", rank, map.rank));
  if (shared % 128 != 0) fault(text("TMA needs a shared address that 128 divides, not %u", shared));
  const auto element_bytes = static_cast<i64>(map.stride_bytes[0]);
  const i64 first_byte = at[0] * element_bytes;
  if (first_byte % kChunk != 0) {
    fault(text("TMA's innermost coordinate, %d, is not on a multiple of 16 bytes", at[0]));
  }

  const i64 array_row_bytes = static_cast<i64>(map.extents[0]) * element_bytes;
  const u32 box_row_bytes = map.box[0] * element_bytes;
  // A row that is narrower than its swizzle still takes up the swizzle's width.
  const u32 pitch = std::max<u32>(box_row_bytes, map.swizzle_bytes);
  u32 rows = 1;
  for (int axis = 1; axis < rank; ++axis) rows *= map.box[axis];

  std::vector<BoxChunk> chunks;
  chunks.reserve(rows * box_row_bytes / kChunk);
  for (u32 row = 0; row < rows; ++row) {
    bool inside = true;
    u64 row_offset = 0;
    for (u32 axis = 1, rest = row; axis < map.rank; rest /= map.box[axis++]) {
      const u64 coordinate = i64{at[axis]} + rest % map.box[axis];
      inside &= coordinate < map.extents[axis];
      row_offset += coordinate * map.stride_bytes[axis];
    }
    for (u32 column = 0; column < box_row_bytes; column += kChunk) {
      BoxChunk& chunk = chunks.emplace_back();
      chunk.shared = swizzled(shared + row * pitch + column, map.swizzle_bytes);
      const i64 byte = first_byte + column;
      if (!inside || byte < 0 || byte >= array_row_bytes) continue;
      chunk.valid_bytes = std::min(kChunk, array_row_bytes - byte);
      chunk.global = map.address + row_offset + byte;
      chunk.type = map.type;
      global_memory::check("a TMA access", chunk.global, chunk.valid_bytes);
    }
  }
  return chunks;
}

}  // namespace host_gpu
