// Each thread brings in 16 bytes of `in`, and writes a row of `out` for each instruction.
extern "C" __global__ void __launch_bounds__(128) test(const u8* in, Bits<16>* out) {
  const u32 thread = thread_index(), mine = shared_base() + thread * 16;
  const u32 across = shared_base() + (127 - thread) * 16, full = shared_base() + 8192;
  const auto show = [&](u32 row, Bits<16> bits) { store_global(out + row * 128 + thread, bits); };
  const Bits<16> bits = load_global<16>(in + thread * 16);
  store_streaming(out + 6 * 128 + thread, load_streaming(in + thread * 16));

  if (thread == 0) mbarrier_init(full, 128);
  const u32 some = sync_threads_any(1, 128, thread == 77);
  const u32 of_my_half = sync_threads_any(2 + thread / 64, 64, thread == 77);
  show(0, {{shuffle_xor_word(thread, 5), shuffle_word(thread, thread * 3), some, of_my_half}});
  show(7, {{all_lanes(true), all_lanes(thread != 77), all_lanes(thread < 40), all_lanes(false)}});

  copy_async(mine + 2048, in + thread * 16, thread % 17);
  arrive_after_copies(full);
  mbarrier_wait(full, 1);
  mbarrier_wait(full, 0);
  show(1, load_shared<16>(across + 2048));

  copy_async(mine, in + thread * 16, 16);
  await_copies();
  sync_warp();
  show(2, load_matrices<false>(mine));
  show(3, load_matrices<true>(mine));

#if __CUDA_ARCH__ >= 900
  store_matrices<false>(mine + 4096, bits);
  store_matrices<true>(mine + 6144, bits);
  sync_warp();
  show(4, load_shared<16>(mine + 4096));
  show(5, load_shared<16>(mine + 6144));
#endif
}
