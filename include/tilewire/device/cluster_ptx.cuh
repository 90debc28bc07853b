#pragma once

#include "tilewire/device/abi.h"

/// sm_90: clusters of two thread blocks, each the other's *partner*. Addresses are this block's,
/// and stand for the same offsets in the partner's shared memory.
namespace tilewire::device {

/// Publishes this thread's `mbarrier_init`s to whoever passes the next `sync_cluster`.
TILEWIRE_DEVICE void release_mbarriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/// Among all threads of both blocks. It orders no ordinary accesses.
TILEWIRE_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

/// Writes four words in the partner, whose `barrier` counts their 16 bytes.
TILEWIRE_DEVICE void store_in_partner(u32 address, const u32* words, u32 barrier) {
  asm volatile(
      "{ .reg .b32 other, to, counter; mov.u32 other, %%cluster_ctarank; xor.b32 other, other, 1;"
      " mapa.shared::cluster.u32 to, %0, other; mapa.shared::cluster.u32 counter, %1, other;"
      " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
      " [to], {%2, %3, %4, %5}, [counter]; }" ::"r"(address),
      "r"(barrier), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

/// `mbarrier_wait`, which also acquires what the partner stored.
TILEWIRE_DEVICE void await_partner(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64"
      " done, [%0], %1; @!done bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

/// `tma_load` into both blocks, with one read. Each block's `barrier` counts the whole box.
template <int kRank>
TILEWIRE_DEVICE void tma_load_for_both(u32 destination, const TensorMap* map,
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
