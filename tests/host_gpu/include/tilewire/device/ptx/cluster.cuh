#pragma once

#include "host_gpu/instructions.h"

namespace tilewire::device {

using host_gpu::arrive_in_cluster_peer;
using host_gpu::has_cluster_peer;
using host_gpu::store_in_cluster_peer;
using host_gpu::sync_cluster;

inline void release_mbarriers() {}
inline void await_cluster_peer(u32 barrier, u32 parity) {
  host_gpu::mbarrier_wait(barrier, parity);
}

template <int kRank>
void tma_load_multicast(u32 destination, const TensorMap* map, const i32 (&at)[kRank],
                        u32 barrier) {
  host_gpu::tma_load_multicast(destination, map, at, kRank, barrier);
}

}  // namespace tilewire::device
