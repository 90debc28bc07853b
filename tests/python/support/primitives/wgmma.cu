// d[64, N] = 1 + a[64, K] x b[K, N], for K of 128 bytes. TMA brings each operand in as panels that
// are one swizzle wide. A_SOURCE and B_SOURCE say where an operand is read from.
enum Source { k_major, mn_major, registers };

extern "C" __global__ void __launch_bounds__(128)
    test(const __grid_constant__ TensorMap a_map, const __grid_constant__ TensorMap b_map,
         const u32* a, ACC* d, u32 swizzle, u32 element_bytes) {
  const u32 thread = thread_index(), lane = thread % 32, row = thread / 32 * 16 + lane / 4;
  const u32 a_tile = shared_base(), b_tile = a_tile + 64 * 128, full = b_tile + N * 128;
  const u32 depth = 128 / element_bytes;

  const auto bring = [&](const TensorMap* map, u32 tile, u32 mn, bool transposed) {
    const u32 rows = transposed ? depth : mn, row_bytes = transposed ? mn * element_bytes : 128;
    for (u32 byte = 0; byte < row_bytes; byte += swizzle) {
      tma_load(tile + byte * rows, map, {i32(byte / element_bytes), 0}, full);
    }
  };
  const auto describe = [&](u32 tile, u32 mn, bool transposed, u32 step) {
    const u32 panel = (transposed ? depth : mn) * swizzle, eight_rows = 8 * swizzle;
    const u32 start =
        transposed ? step * 16 * swizzle : 32 * step / swizzle * panel + 32 * step % swizzle;
    const bool swapped = transposed && swizzle == 16;
    const u64 mode = swizzle == 128 ? 1 : swizzle == 64 ? 2 : swizzle == 32 ? 3 : 0;
    return (tile + start) / 16 | u64((swapped ? eight_rows : panel) / 16) << 16 |
           u64((swapped ? panel : eight_rows) / 16) << 32 | mode << 62;
  };

  if (thread == 0) mbarrier_init(full, 1);
  fence_async_shared();
  sync_threads(0, 128);
  if (thread == 0) {
    mbarrier_arrive_expecting(full, (64 + N) * 128);
    bring(&a_map, a_tile, 64, A_SOURCE == mn_major);
    bring(&b_map, b_tile, N, B_SOURCE == mn_major);
  }
  u32 fragments[16];
  ACC sums[N / 2];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    fragments[i] = load_global<4>(a + (row + i % 2 * 8) * 32 + i / 2 * 4 + lane % 4).words[0];
    pin(fragments[i]);
  }
#pragma unroll
  for (ACC& sum : sums) pin(sum = 1);
  mbarrier_wait(full, 0);

  wgmma_fence();
  const auto multiply = [&](auto a_operand, u32 step) {
    wgmma<N, Input::A_TYPE, Input::B_TYPE, A_SOURCE == mn_major, B_SOURCE == mn_major>(
        sums, a_operand, describe(b_tile, N, B_SOURCE == mn_major, step));
  };
#pragma unroll
  for (u32 step = 0; step < 4; ++step) {
#if A_IN_REGISTERS
    multiply(static_cast<const u32*>(fragments + 4 * step), step);
#else
    multiply(describe(a_tile, 64, A_SOURCE == mn_major, step), step);
#endif
  }
  wgmma_commit();
  wgmma_wait<0>();
#pragma unroll
  for (int i = 0; i < N / 2; ++i) {
    pin(sums[i]);
    store_global<4>(d + (row + i / 2 % 2 * 8) * N + i / 4 * 8 + lane % 4 * 2 + i % 2,
                    bit_cast<Bits<4>>(sums[i]));
  }
}
