#pragma once

#include "tilewire/device/abi.h"

/// Asynchronous copies and the mbarriers that they complete on. A barrier is 8 bytes of shared
/// memory. What is not marked sm_90 also runs on sm_80.
namespace tilewire::device {

TILEWIRE_DEVICE void mbarrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

/// Arrives, and releases this thread's earlier accesses to the CTA.
TILEWIRE_DEVICE void mbarrier_arrive(u32 barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier)
               : "memory");
}

/// sm_90: arrives, and makes the phase wait for `bytes` more of TMA data.
TILEWIRE_DEVICE void mbarrier_arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

/// Returns once the phase of this parity is over; on a new barrier, parity 1 is.
TILEWIRE_DEVICE void mbarrier_wait(u32 barrier, u32 parity) {
#if __CUDA_ARCH__ >= 900
#define TILEWIRE_POLL "try_wait"
#else
#define TILEWIRE_POLL "test_wait"
#endif
  asm volatile("{ .reg .pred done; again: mbarrier." TILEWIRE_POLL
               ".parity.shared.b64 done, [%0], %1; @!done bra again; }" ::"r"(barrier),
               "r"(parity)
               : "memory");
#undef TILEWIRE_POLL
}

/// `cp.async` of 16 bytes: the first `valid_bytes` come from `source`, and the rest are zero.
TILEWIRE_DEVICE void copy_async(u32 destination, const void* source, u32 valid_bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(valid_bytes)
               : "memory");
}

/// One of the barrier's counted arrivals happens when this thread's earlier `copy_async`s land.
TILEWIRE_DEVICE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

/// Returns when this thread's `copy_async`s have landed.
TILEWIRE_DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// sm_90: orders ordinary accesses to shared memory with those of TMA and WGMMA.
TILEWIRE_DEVICE void fence_async_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// sm_90: the same for global memory.
TILEWIRE_DEVICE void fence_async_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

TILEWIRE_DEVICE void prefetch_map(const TensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

/// sm_90: TMA moves the map's box whose first element is `at`, innermost axis first.
template <bool kEvictFirst = false, int kRank>
TILEWIRE_DEVICE void tma_load(u32 destination, const TensorMap* map, const i32 (&at)[kRank],
                              u32 barrier) {
#define TILEWIRE_COPY(rank) \
  "cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define TILEWIRE_LOAD(rank, list, ...)                                                            \
  if constexpr (kRank == rank && kEvictFirst)                                                     \
    asm volatile(                                                                                 \
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy; " TILEWIRE_COPY( \
            rank) ".L2::cache_hint [%0], [%1, {" list "}], [%2], policy; }" ::"r"(destination),   \
        "l"(map), "r"(barrier), __VA_ARGS__                                                       \
        : "memory");                                                                              \
  else if constexpr (kRank == rank)                                                               \
  asm volatile(TILEWIRE_COPY(rank) " [%0], [%1, {" list "}], [%2];" ::"r"(destination), "l"(map), \
               "r"(barrier), __VA_ARGS__                                                          \
               : "memory")
  TILEWIRE_LOAD(1, "%3", "r"(at[0]));
  TILEWIRE_LOAD(2, "%3, %4", "r"(at[0]), "r"(at[1]));
  TILEWIRE_LOAD(3, "%3, %4, %5", "r"(at[0]), "r"(at[1]), "r"(at[2]));
  TILEWIRE_LOAD(4, "%3, %4, %5, %6", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]));
  TILEWIRE_LOAD(5, "%3, %4, %5, %6, %7", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]),
                "r"(at[4]));
#undef TILEWIRE_LOAD
#undef TILEWIRE_COPY
}

#define TILEWIRE_WRITE(rank, head, tail, list, ...)                         \
  if constexpr (kRank == rank)                                              \
  asm volatile(head ".async.bulk.tensor." #rank "d.global.shared::cta" tail \
                    ".bulk_group [%0, {" list "}], [%1];" ::"l"(map),       \
               "r"(source), __VA_ARGS__                                     \
               : "memory")
#define TILEWIRE_WRITE_BOX(head, tail)                                                             \
  TILEWIRE_WRITE(1, head, tail, "%2", "r"(at[0]));                                                 \
  TILEWIRE_WRITE(2, head, tail, "%2, %3", "r"(at[0]), "r"(at[1]));                                 \
  TILEWIRE_WRITE(3, head, tail, "%2, %3, %4", "r"(at[0]), "r"(at[1]), "r"(at[2]));                 \
  TILEWIRE_WRITE(4, head, tail, "%2, %3, %4, %5", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3])); \
  TILEWIRE_WRITE(5, head, tail, "%2, %3, %4, %5, %6", "r"(at[0]), "r"(at[1]), "r"(at[2]),          \
                 "r"(at[3]), "r"(at[4]))

template <int kRank>
TILEWIRE_DEVICE void tma_store(const TensorMap* map, const i32 (&at)[kRank], u32 source) {
  TILEWIRE_WRITE_BOX("cp", "");
}

/// sm_90: a `tma_store` that adds in the map's type. It is relaxed, and atomic for each element
/// within the GPU.
template <int kRank>
TILEWIRE_DEVICE void tma_add(const TensorMap* map, const i32 (&at)[kRank], u32 source) {
  TILEWIRE_WRITE_BOX("cp.reduce", ".add.tile");
}

#undef TILEWIRE_WRITE_BOX
#undef TILEWIRE_WRITE

/// sm_90: TMA moves a run of bytes. Their number and both addresses are multiples of 16.
TILEWIRE_DEVICE void bulk_load(u32 destination, const void* source, u32 bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(destination),
      "l"(source), "r"(bytes), "r"(barrier)
      : "memory");
}

TILEWIRE_DEVICE void bulk_store(void* destination, u32 source, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(destination),
               "r"(source), "r"(bytes)
               : "memory");
}

/// sm_90: closes a group of this thread's `tma_store`s, `tma_add`s and `bulk_store`s.
TILEWIRE_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// sm_90: all but this thread's newest `kPending` groups have read their shared memory.
template <int kPending>
TILEWIRE_DEVICE void await_store_sources() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

/// sm_90: all of this thread's groups have reached global memory.
TILEWIRE_DEVICE void await_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

}  // namespace tilewire::device
