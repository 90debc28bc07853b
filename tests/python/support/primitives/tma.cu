// Loads a box of one array into zeroed shared memory, shows that memory in `image`, and stores the
// box to the same place in another array, if `stores`.
struct Coordinates {
  i32 at[RANK];
};

extern "C" __global__ void __launch_bounds__(128)
    test(const __grid_constant__ TensorMap from, const __grid_constant__ TensorMap to,
         Coordinates first, u32 box_bytes, u32 stores, u8* image) {
  constexpr u32 kImageBytes = 8192;
  const u32 thread = thread_index(), tile = shared_base(), full = tile + kImageBytes;
  for (u32 byte = thread * 16; byte < kImageBytes; byte += 2048) store_shared<16>(tile + byte, {});
  if (thread == 0) {
    prefetch_map(&from);
    mbarrier_init(full, 1);
  }
  fence_async_shared();
  sync_threads(0, 128);
  if (thread == 0) {
    mbarrier_arrive_expecting(full, box_bytes);
    tma_load(tile, &from, first.at, full);
  }
  mbarrier_wait(full, 0);
  for (u32 byte = thread * 16; byte < kImageBytes; byte += 2048) {
    store_global<16>(image + byte, load_shared<16>(tile + byte));
  }
  if (thread == 0 && stores) {
    tma_store(&to, first.at, tile);
    commit_stores();
    await_store_sources<0>();
    await_stores();
  }
}
