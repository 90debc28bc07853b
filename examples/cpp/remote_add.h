// The kernel of ../remote_add.py, in C++.

#pragma once

#include "tilewire/tilewire.h"

namespace tw = tilewire;

inline void remote_add(tw::Array a, tw::Array b, tw::Array sums, int tile) {
  const tw::Tile i = tw::bid(0);
  const tw::Tile next = (tw::comm::my_pe() + 1) % tw::comm::n_pes();
  tw::comm::put(sums, {i}, tw::load(a, {i}, {tile}) + tw::load(b, {i}, {tile}), next);
}
