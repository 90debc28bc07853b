// Row k of `out` is the k-th of the comma-separated EXPRESSIONS, of x, y and z.
template <class To, Round kRound = Round::standard, class From>
To second_of_pair(From x, From y) {
  To a, b;
  convert_pair<To, kRound>(a, b, y, x);
  return b;
}

template <class... Results>
void write(u64* out, u32 count, Results... results) {
  // Each result takes the low end of a 64-bit word.
  const auto write_one = [&](auto result) {
    Bits<sizeof result> bits{};
    if constexpr (sizeof result < 4) {
      bits.words[0] = bit_cast<Choose<sizeof result == 1, u8, u16>>(result);
    } else {
      bits = bit_cast<decltype(bits)>(result);
    }
    store_global(out, bits);
    out += count;
  };
  (write_one(results), ...);
}

extern "C" __global__ void __launch_bounds__(128) test(const TYPE* in, u64* out, u32 count) {
  for (u32 i = thread_index(); i < count; i += 128) {
    const TYPE x = in[i], y = in[count + i], z = in[2 * count + i];
    write(out + i, count, EXPRESSIONS);
  }
}
