#pragma once

#include "tilewire/device/abi.h"

/// sm_90: clusters of two CTAs, each the other's *peer*. Addresses are this block's,
/// and stand for the same offsets in the peer's shared memory.
namespace tilewire::device {

/// The launch decides that.
TILEWIRE_DEVICE bool has_cluster_peer() {
  u32 blocks;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
  return blocks == 2;
}

/// Publishes this thread's `mbarrier_init`s to whoever passes the next `sync_cluster`.
TILEWIRE_DEVICE void release_mbarriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/// Among all threads of both blocks. It orders no ordinary accesses.
TILEWIRE_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

TILEWIRE_DEVICE u32 in_partner(u32 address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(~blockIdx.x & 1));
  return address;
}

/// Writes four words in the peer, whose `barrier` counts their 16 bytes.
TILEWIRE_DEVICE void store_in_cluster_peer(u32 address, const u32* words, u32 barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
      " [%0], {%2, %3, %4, %5}, [%1];" ::"r"(in_partner(address)),
      "r"(in_partner(barrier)), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

TILEWIRE_DEVICE void arrive_in_cluster_peer(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_partner(barrier))
               : "memory");
}

/// `mbarrier_wait`, which also acquires what the peer stored.
TILEWIRE_DEVICE void await_cluster_peer(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64"
      " done, [%0], %1; @!done bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

/// `tma_load` into both blocks, with one read. Each block's `barrier` counts the whole box.
template <int kRank>
TILEWIRE_DEVICE void tma_load_multicast(u32 destination, const TensorMap* map,
                                        const i32 (&at)[kRank], u32 barrier) {
#define TILEWIRE_LOAD(rank, list, ...)                                                         \
  if constexpr (kRank == rank)                                                                 \
  asm volatile("cp.async.bulk.tensor." #rank                                                   \
               "d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0]" \
               ", [%1, {" list "}], [%2], %3;" ::"r"(destination),                             \
               "l"(map), "r"(barrier), "h"(u16{3}), __VA_ARGS__                                \
               : "memory")
  TILEWIRE_LOAD(1, "%4", "r"(at[0]));
  TILEWIRE_LOAD(2, "%4, %5", "r"(at[0]), "r"(at[1]));
  TILEWIRE_LOAD(3, "%4, %5, %6", "r"(at[0]), "r"(at[1]), "r"(at[2]));
  TILEWIRE_LOAD(4, "%4, %5, %6, %7", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]));
  TILEWIRE_LOAD(5, "%4, %5, %6, %7, %8", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]),
                "r"(at[4]));
#undef TILEWIRE_LOAD
}

}  // namespace tilewire::device
