// d[16, 8] = 1 + a[16, K] x transpose(b[8, K]), for K of 32 bytes.
extern "C" __global__ void __launch_bounds__(32) test(const u32* a, const u32* b, ACC* d) {
  const u32 row = thread_index() / 4, column = thread_index() % 4;
  u32 a_words[4], b_words[2];
  for (int i = 0; i < 4; ++i) {
    a_words[i] = load_global<4>(a + (row + i % 2 * 8) * 8 + i / 2 * 4 + column).words[0];
  }
  for (int i = 0; i < 2; ++i) b_words[i] = load_global<4>(b + row * 8 + i * 4 + column).words[0];
  ACC sums[4] = {1, 1, 1, 1};
  mma_sync<Input::A_TYPE, Input::B_TYPE>(sums, a_words, b_words);
  for (int i = 0; i < 4; ++i) {
    store_global<4>(d + (row + i / 2 * 8) * 8 + column * 2 + i % 2, bit_cast<Bits<4>>(sums[i]));
  }
}
