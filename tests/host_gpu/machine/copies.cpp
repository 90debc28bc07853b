// The instructions of ptx/pipeline.cuh. A copy lands only once a thread waits for it.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>

#include "machine/block.h"
#include "machine/global_memory.h"

namespace host_gpu {
namespace {

constexpr u32 kChunk = SharedMemory::kChunk;
constexpr u32 kMaxCount = (1 << 20) - 1;  // of an mbarrier's arrivals, and of its bytes

Mbarrier& use_mbarrier(u32 address) {
  running->block->shared.check_barrier(running->warp->index, address);
  return running->block->mbarriers[address];
}

void end_phase_if_complete(Mbarrier& barrier) {
  if (barrier.pending_arrivals != 0 || barrier.pending_bytes != 0) return;
  ++barrier.phase;
  barrier.pending_arrivals = barrier.arrivals;
  barrier.completed = barrier.arrived;
  for (Thread* thread : barrier.sleepers) thread->wake();
  barrier.sleepers.clear();
}

void count_arrival(Mbarrier& barrier, u32 address) {
  if (barrier.pending_arrivals == 0) {
    fault(text("the mbarrier at offset %u gets more than its %u arrivals in phase %u",
               address - kSharedBase, barrier.arrivals, barrier.phase));
  }
  --barrier.pending_arrivals;
  end_phase_if_complete(barrier);
}

/// Lands the thread's cp.asyncs up to its first arrival on `last_barrier`, or else all of them.
void land_copies(Thread& thread, const Mbarrier* last_barrier) {
  Block& block = *thread.block;
  const u32 warp = thread.warp->index;
  auto step = thread.copies.begin();
  for (bool done = false; !done && step != thread.copies.end(); ++step) {
    if (!step->is_arrival) {
      block.shared.end_async_write(warp, step->address, false);
      continue;
    }
    Mbarrier& barrier = block.mbarriers[step->address];
    barrier.copiers.erase(std::ranges::find(barrier.copiers, &thread));
    block.shared.release_copies(warp, barrier.arrived);
    count_arrival(barrier, step->address);
    done = &barrier == last_barrier;
  }
  thread.copies.erase(thread.copies.begin(), step);
}

/// To nearest-even, and every NaN to the same one.
void round_to_tf32(u8* bytes) {
  u32 bits = 0;
  std::memcpy(&bits, bytes, sizeof bits);
  const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
  bits = (is_nan ? 0x7fffffff : bits + 0xfff + (bits >> 13 & 1)) & ~0x1fffU;
  std::memcpy(bytes, &bits, sizeof bits);
}

void read_array(SharedMemory& shared, BulkLoad& load) {
  for (const BoxChunk& chunk : load.chunks) {
    std::memset(shared.data(chunk.shared), 0, kChunk);
    std::copy_n(chunk.global, chunk.valid_bytes, shared.data(chunk.shared));
    for (u32 at = 0; chunk.type == MapType::tfloat32 && at < kChunk; at += 4)
      round_to_tf32(shared.data(chunk.shared + at));
  }
  load.has_read = true;
}

void land_load(Block& block, BulkLoad& load) {
  if (!load.has_read) read_array(block.shared, load);
  for (const BoxChunk& chunk : load.chunks) {
    block.shared.end_async_write(load.warp, chunk.shared, true);
  }
  Mbarrier& barrier = block.mbarriers[load.barrier];
  block.shared.release_copies(load.warp, barrier.arrived);
  barrier.pending_bytes -= static_cast<i64>(load.chunks.size()) * kChunk;
  end_phase_if_complete(barrier);
}

template <class Word, class Add>
void add_words(u8* global, const u8* source, Add add) {
  for (u32 at = 0; at < kChunk; at += sizeof(Word)) {
    Word words[2];
    std::memcpy(&words[0], global + at, sizeof(Word));
    std::memcpy(&words[1], source + at, sizeof(Word));
    const auto sum = static_cast<Word>(add(words[0], words[1]));
    std::memcpy(global + at, &sum, sizeof sum);
  }
}

void add_chunk(const BoxChunk& chunk, const u8* source) {
  const auto halves = [&](Input type, u32 one) {
    add_words<u16>(chunk.global, source,
                   [&](u32 x, u32 y) { return fused_multiply_add(type, x, one, y); });
  };
  switch (chunk.type) {
    case MapType::uint32: return add_words<u32>(chunk.global, source, std::plus());
    case MapType::uint64: return add_words<u64>(chunk.global, source, std::plus());
    case MapType::float32: return add_words<float>(chunk.global, source, std::plus());
    case MapType::float16: return halves(Input::f16, 0x3c00);
    case MapType::bfloat16: return halves(Input::bf16, 0x3f80);
    default: fault("TMA cannot add in its tensor map's type");
  }
}

/// Unlike a load, a store is clipped only to whole chunks: an H100 overruns a row that ends in one.
void write_array(const BulkStore& store) {
  for (std::size_t i = 0; i < store.chunks.size(); ++i) {
    if (store.chunks[i].valid_bytes == 0) continue;
    if (store.adds) {
      add_chunk(store.chunks[i], &store.bytes[i * kChunk]);
    } else {
      std::copy_n(&store.bytes[i * kChunk], kChunk, store.chunks[i].global);
    }
  }
}

}  // namespace

bool land_awaited_copy(Block& block) {
  if (!block.loads.empty()) {
    const std::size_t first = block.grid.random();
    for (std::size_t i = 0; i < block.loads.size(); ++i) {
      const auto load = block.loads.begin() + (first + i) % block.loads.size();
      if (block.mbarriers[load->barrier].sleepers.empty()) continue;
      land_load(block, *load);
      block.loads.erase(load);
      return true;
    }
  }
  for (auto& [address, barrier] : block.mbarriers) {
    if (barrier.sleepers.empty() || barrier.copiers.empty()) continue;
    while (!barrier.sleepers.empty() && !barrier.copiers.empty()) {
      land_copies(*barrier.copiers.front(), &barrier);
    }
    return true;
  }
  return false;
}

bool is_in_use(const Block& block, const TensorMap* map) {
  const auto reads_it = [&](const BulkStore& store) {
    return store.map == map && store.holds_source;
  };
  return std::ranges::count(block.loads, map, &BulkLoad::map) > 0 ||
         std::ranges::any_of(block.threads, [&](const Thread& thread) {
           return std::ranges::any_of(thread.stores, reads_it);
         });
}

void finish_copies(Block& block) {
  if (!block.loads.empty()) {
    fault(text("the block ended with no wait for a TMA load on the mbarrier at offset %u",
               block.loads.front().barrier - kSharedBase));
  }
  for (const Thread& thread : block.threads) {
    for (const BulkStore& store : thread.stores) {
      if (store.holds_source) {
        fault(text("the block ended while a TMA store of thread %u may still read shared memory",
                   thread.index));
      }
      write_array(store);
    }
  }
}

void mbarrier_init(u32 address, u32 arrivals) {
  if (arrivals == 0 || arrivals > kMaxCount) fault(text("an mbarrier of %u arrivals", arrivals));
  running->block->shared.claim_for_barrier(running->warp->index, address);
  running->block->mbarriers[address] = {.arrivals = arrivals, .pending_arrivals = arrivals};
}

void mbarrier_arrive(u32 address, u32 expected_bytes) {
  if (expected_bytes > kMaxCount) fault(text("an mbarrier cannot expect %u bytes", expected_bytes));
  Mbarrier& barrier = use_mbarrier(address);
  running->block->shared.release(running->warp->index, barrier.arrived);
  barrier.pending_bytes += expected_bytes;
  count_arrival(barrier, address);
}

void mbarrier_wait(u32 address, u32 parity) {
  if (parity > 1) fault(text("a phase's parity is 0 or 1, not %u", parity));
  Mbarrier& barrier = use_mbarrier(address);
  // As on the card, a thread that sleeps through two phases misses both.
  while (barrier.phase % 2 == parity) {
    barrier.sleepers.push_back(running);
    running->sleep("the mbarrier at offset", address - kSharedBase);
  }
  running->block->shared.acquire(running->warp->index, barrier.completed);
}

void copy_async(u32 destination, const void* source, u32 valid_bytes) {
  if (valid_bytes > kChunk) fault(text("cp.async cannot take %u of 16 bytes", valid_bytes));
  u8 value[kChunk] = {};
  if (valid_bytes != 0) {
    if (reinterpret_cast<std::uintptr_t>(source) % kChunk != 0) {
      fault(text("the source of a cp.async, %p, is misaligned", source));
    }
    global_memory::check("a cp.async", source, valid_bytes);
    std::memcpy(value, source, valid_bytes);
  }
  running->block->shared.begin_async_write(running->warp->index, destination, value);
  running->copies.push_back({destination, false});
}

void arrive_after_copies(u32 address) {
  use_mbarrier(address).copiers.push_back(running);
  running->copies.push_back({address, true});
}

void await_copies() {
  land_copies(*running, nullptr);
  running->block->shared.acquire_own_copies(running->warp->index);
}

void fence_async_shared() { running->block->shared.fence_proxies(running->warp->index); }

namespace {

std::vector<BoxChunk> locate_run(const void* global, u32 shared, u32 bytes) {
  if ((reinterpret_cast<std::uintptr_t>(global) | shared | bytes) % kChunk != 0) {
    fault(text("a bulk copy of %u bytes between %p and offset %u is misaligned", bytes, global,
               shared - kSharedBase));
  }
  global_memory::check("a bulk copy", global, bytes);
  std::vector<BoxChunk> chunks;
  for (u32 at = 0; at < bytes; at += kChunk)
    chunks.push_back({shared + at, kChunk, static_cast<u8*>(const_cast<void*>(global)) + at});
  return chunks;
}

/// In a peer it counts as a copy by the warp of the same number, which must be ready for it.
BulkLoad& start_load(Block& block, std::vector<BoxChunk> chunks, u32 barrier, bool is_tma = true) {
  block.shared.check_barrier(running->warp->index, barrier);
  BulkLoad load{running->warp->index, barrier, false, std::move(chunks)};
  for (const BoxChunk& chunk : load.chunks) {
    block.shared.begin_async_write(load.warp, chunk.shared, nullptr);
    if (is_tma) block.shared.check_loads_are_fenced(load.warp, chunk.shared);
  }
  // An early read shows a missing wait for the array's writer, and a late one an early overwrite.
  if (block.grid.random() % 2 == 0) read_array(block.shared, load);
  return block.loads.emplace_back(std::move(load));
}

void start_store(std::vector<BoxChunk> chunks) {
  BulkStore store{.group = running->store_groups, .chunks = std::move(chunks)};
  for (const BoxChunk& chunk : store.chunks) {
    if (chunk.valid_bytes != 0) global_memory::check("a TMA store", chunk.global, kChunk);
    const u8* bytes =
        running->block->shared.begin_async_read("a TMA read", running->warp->index, chunk.shared);
    store.bytes.insert(store.bytes.end(), bytes, bytes + kChunk);
  }
  running->stores.push_back(std::move(store));
}

}  // namespace

void tma_load(u32 destination, const TensorMap* map, const i32* at, int rank, u32 barrier) {
  start_load(*running->block, locate_box(map, at, rank, destination), barrier).map = map;
}

void tma_load_multicast(u32 destination, const TensorMap* map, const i32* at, int rank,
                        u32 barrier) {
  tma_load(destination, map, at, rank, barrier);
  start_load(cluster_peer_block(), locate_box(map, at, rank, destination), barrier);
}

void arrive_in_cluster_peer(u32 barrier) {
  Block& peer = cluster_peer_block();
  peer.shared.check_barrier(running->warp->index, barrier);
  count_arrival(peer.mbarriers[barrier], barrier);
}

void store_in_cluster_peer(u32 address, const u32* words, u32 barrier) {
  std::vector<u8> bytes(kChunk);
  std::memcpy(bytes.data(), words, kChunk);
  BulkLoad& store = start_load(cluster_peer_block(), {{address, kChunk, bytes.data()}}, barrier,
                               /*is_tma=*/false);
  store.own_bytes = std::move(bytes);
}

void tma_store(const TensorMap* map, const i32* at, int rank, u32 source) {
  if (std::any_of(at, at + rank, [](i32 coordinate) { return coordinate < 0; })) {
    fault("a TMA store cannot start at a negative coordinate");
  }
  start_store(locate_box(map, at, rank, source));
  running->stores.back().map = map;
}

void tma_add(const TensorMap* map, const i32* at, int rank, u32 source) {
  tma_store(map, at, rank, source);
  running->stores.back().adds = true;
}

void bulk_load(u32 destination, const void* source, u32 bytes, u32 barrier) {
  start_load(*running->block, locate_run(source, destination, bytes), barrier);
}

void bulk_store(void* destination, u32 source, u32 bytes) {
  start_store(locate_run(destination, source, bytes));
}

void commit_stores() { ++running->store_groups; }

void await_stores(u32 pending_groups, bool sources_only) {
  Thread& self = *running;
  auto store = self.stores.begin();
  for (; store != self.stores.end() && store->group + pending_groups < self.store_groups; ++store) {
    if (std::exchange(store->holds_source, false)) {
      for (const BoxChunk& chunk : store->chunks) {
        self.block->shared.end_async_read(self.warp->index, chunk.shared);
      }
    }
    if (!sources_only) write_array(*store);
  }
  if (!sources_only) self.stores.erase(self.stores.begin(), store);
}

}  // namespace host_gpu
