// The kernel of ../all_gather_matmul.py, in C++.

#pragma once

#include "tilewire/tilewire.h"

namespace tw = tilewire;
using tw::Array;
using tw::Tile;

inline constexpr int kTileM = 128, kTileN = 256, kTileK = 64;

inline void all_gather_matmul(const tw::comm::Gathered& a, const Array& b, const Array& c) {
  const auto at = a.tile_order(c, {kTileM, kTileN}, tw::bid(0));
  Tile total = tw::zeros({kTileM, kTileN}, tw::DType::float32);
  for_range(cdiv(a.shape(1), kTileK), [&](Tile k) {
    const Tile x = a.load({at.row, k}, {kTileM, kTileK});
    const Tile w = load(b, {k, at.column}, {kTileK, kTileN}, {.padding = tw::PaddingMode::zero});
    total = mma(x, w, total);
  });
  store(c, {at.row, at.column}, total.astype(c.dtype()));
}

/// One for each tile of `c`.
inline std::int64_t blocks_for(const tw::ArrayRef& c) {
  return (c.shape()[0] + kTileM - 1) / kTileM * ((c.shape()[1] + kTileN - 1) / kTileN);
}
