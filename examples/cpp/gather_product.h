#pragma once

#include <bit>

#include "all_gather_matmul.h"
#include "harness.h"

/// Small integers, whose products add up exactly.
inline int entry(int matrix, int row, int column) {
  return (matrix * 7 + row * 3 + column * (row % 5 + 1)) % 5 - 2;
}

inline std::uint16_t bfloat16_bits(int value) {
  return std::bit_cast<std::uint32_t>(static_cast<float>(value)) >> 16;
}

/// Launches an all-gather + GEMM that takes (a, b, c), and checks `c`.
inline void check_gather_product(const tilewire::World& world, const tilewire::Kernel& kernel) {
  using tilewire::DType;
  constexpr int kRows = 130, kN = 264, kK = 136;
  const int me = world.my_pe(), m = world.n_pes() * kRows;
  const auto matrix = [&](int number, int first_row, int rows, int columns) {
    std::vector<std::uint16_t> bits(rows * columns);
    for (int i = 0; i < rows * columns; ++i)
      bits[i] = bfloat16_bits(entry(number, first_row + i / columns, i % columns));
    return world.array(bits, {rows, columns}, DType::bfloat16);
  };
  const auto shard = matrix(0, me * kRows, kRows, kK);
  const auto b = matrix(1 + me, 0, kK, kN);
  const auto c = world.empty({m, kN}, DType::float32);
  kernel.launch(world.stream(), blocks_for(c), {world.gathered(shard), b, c});

  std::vector<float> expected(m * kN);
  for (int i = 0; i < m * kN; ++i) {
    for (int k = 0; k < kK; ++k)
      expected[i] += static_cast<float>(entry(0, i / kN, k) * entry(1 + me, k, i % kN));
  }
  require_equal(c.to_vector<float>(), expected);
}
