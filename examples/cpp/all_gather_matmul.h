// The kernel of ../all_gather_matmul.py, in C++.

#pragma once

#include "tilewire/tilewire.h"

namespace tw = tilewire;
using tw::Array;
using tw::Tile;

inline constexpr int kTileM = 128, kTileN = 256, kTileK = 64;

inline void send_panel(const Array& shard, const Array& a, const Array& arrived, const Tile& job,
                       const Tile& epoch) {
  const Tile me = tw::comm::my_pe();
  const int pes = tw::comm::n_pes();
  const Tile panels = cdiv(shard.shape(0), kTileM);
  // Our own copy goes first, and then in the order in which the others will ask for ours.
  const Tile target = (me + pes - job / panels) % pes, panel = job % panels;
  const Tile row = me * panels + panel;
  for_range(cdiv(shard.shape(1), kTileK), [&](Tile k) {
    tw::comm::put(a, {row, k}, load(shard, {panel, k}, {kTileM, kTileK}), target);
  });
  tw::comm::signal(arrived, {row}, target, epoch, tw::comm::SignalOp::set);
}

inline void multiply_tile(const Array& a, const Array& b, const Array& c, const Tile& row,
                          const Tile& column) {
  const tw::AccessOptions padded{.padding = tw::PaddingMode::zero};
  Tile total = tw::zeros({kTileM, kTileN}, tw::DType::float32);
  for_range(cdiv(a.shape(1), kTileK), [&](Tile k) {
    const Tile x = load(a, {row, k}, {kTileM, kTileK}, padded);
    const Tile w = load(b, {k, column}, {kTileK, kTileN}, padded);
    total = mma(x, w, total);
  });
  store(c, {row, column}, total.astype(c.dtype()));
}

inline void all_gather_matmul(Array shard, Array b, Array c, Array a, Array arrived) {
  const Tile epoch = tw::comm::epoch(arrived), panels = arrived.shape(0);
  branch(
      tw::bid(0) < panels, [&] { send_panel(shard, a, arrived, tw::bid(0), epoch); },
      [&] {
        // Each PE starts on its own rows, which arrive first.
        const Tile job = tw::bid(0) - panels, columns = cdiv(b.shape(1), kTileN);
        const Tile row =
            (tw::comm::my_pe() * (panels / tw::comm::n_pes()) + job / columns) % panels;
        tw::comm::wait(arrived, {row}, epoch);
        multiply_tile(a, b, c, row, job % columns);
      });
}
