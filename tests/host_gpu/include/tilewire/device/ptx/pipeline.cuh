#pragma once

#include "host_gpu/instructions.h"

namespace tilewire::device {

using host_gpu::arrive_after_copies;
using host_gpu::await_copies;
using host_gpu::bulk_load;
using host_gpu::bulk_store;
using host_gpu::commit_stores;
using host_gpu::copy_async;
using host_gpu::fence_async_shared;
using host_gpu::mbarrier_init;
using host_gpu::mbarrier_wait;

inline void mbarrier_arrive(u32 barrier) { host_gpu::mbarrier_arrive(barrier, 0); }

inline void mbarrier_arrive_expecting(u32 barrier, u32 bytes) {
  host_gpu::mbarrier_arrive(barrier, bytes);
}

// Global memory has no caches here.
inline void fence_async_global() {}
inline void prefetch_map(const TensorMap*) {}

template <bool kEvictFirst = false, int kRank>
void tma_load(u32 destination, const TensorMap* map, const i32 (&at)[kRank], u32 barrier) {
  host_gpu::tma_load(destination, map, at, kRank, barrier);
}

template <int kRank>
void tma_store(const TensorMap* map, const i32 (&at)[kRank], u32 source) {
  host_gpu::tma_store(map, at, kRank, source);
}

template <int kRank>
void tma_add(const TensorMap* map, const i32 (&at)[kRank], u32 source) {
  host_gpu::tma_add(map, at, kRank, source);
}

template <int kPending>
void await_store_sources() {
  host_gpu::await_stores(kPending, true);
}

inline void await_stores() { host_gpu::await_stores(0, false); }

}  // namespace tilewire::device
