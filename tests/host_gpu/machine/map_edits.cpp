// The instructions of ptx/tensor_map.cuh.

#include <cstdint>
#include <cstring>

#include "machine/block.h"
#include "machine/global_memory.h"

namespace host_gpu {
namespace {

constexpr u32 kPiece = SharedMemory::kChunk;

TiledMap& fields_of(TensorMap* map) {
  auto& fields = *reinterpret_cast<TiledMap*>(map);
  if (fields.magic != TiledMap::kMagic) fault("a tensor map is edited that was never encoded");
  return fields;
}

void check_in_global(const TensorMap* map) {
  if (reinterpret_cast<std::uintptr_t>(map) % sizeof(TensorMap) != 0)
    fault("a tensor map that is edited needs an address that 128 divides");
  global_memory::check("an edit of a tensor map", map, sizeof(TensorMap));
  if (is_in_use(*running->block, map))
    fault("a tensor map is overwritten while a TMA operation may still read it");
}

TensorMap read_from_shared(u32 address) {
  if (address % sizeof(TensorMap) != 0) fault("a tensor map needs an address that 128 divides");
  TensorMap map{};
  for (u32 i = 0; i < sizeof map; i += kPiece) load_shared(&map.words[i / 8], address + i, kPiece);
  return map;
}

void replace(TiledMap& map, MapField field, int axis, u64 value) {
  constexpr u64 kStrideLimit = u64{1} << 40;
  const bool valid =
      field == MapField::extent
          ? value > 0
          : value % kPiece == 0 && (field == MapField::address || value < kStrideLimit);
  if (!valid || axis >= map.rank)
    fault(text("%llu is no address, extent or stride for axis %d of a tensor map", value, axis));
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the instruction takes an integer.
  if (field == MapField::address) map.address = reinterpret_cast<u8*>(value);
  if (field == MapField::extent) map.extents[axis] = value;
  if (field == MapField::stride) map.stride_bytes[axis] = value;
  map.lacks = TiledMap::Fence::release;
}

}  // namespace

void replace_in_map(TensorMap* map, MapField field, int axis, u64 value) {
  check_in_global(map);
  replace(fields_of(map), field, axis, value);
}

void replace_in_map(u32 address, MapField field, int axis, u64 value) {
  TensorMap map = read_from_shared(address);
  replace(fields_of(&map), field, axis, value);
  for (u32 i = 0; i < sizeof map; i += kPiece) store_shared(address + i, &map.words[i / 8], kPiece);
}

void release_map(TensorMap* map) { fields_of(map).lacks = TiledMap::Fence::acquire; }

void release_map(TensorMap* destination, u32 source) {
  converge("tensormap.cp_fenceproxy", [&] {
    check_in_global(destination);
    *destination = read_from_shared(source);
    release_map(destination);
  });
}

void acquire_map(const TensorMap* map) {
  TiledMap& fields = fields_of(const_cast<TensorMap*>(map));
  if (fields.lacks == TiledMap::Fence::acquire) fields.lacks = TiledMap::Fence::none;
}

}  // namespace host_gpu
