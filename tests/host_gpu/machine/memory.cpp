// The instructions of ptx/memory.cuh.

#include <cstdint>
#include <cstring>

#include "machine/block.h"
#include "machine/global_memory.h"

namespace host_gpu {
namespace {

void check_global(const char* access, const void* address, u32 bytes) {
  if ((reinterpret_cast<std::uintptr_t>(address) & (bytes - 1)) != 0) {
    fault(text("%s of %u bytes at %p in global memory is misaligned", access, bytes, address));
  }
  global_memory::check(access, address, bytes);
}

struct MatrixOperands {
  u32 row_address;
  u32* words;
};

/// Where element (row, column) of 8 x 8 matrix `matrix` is: a lane holds two neighbours in a row.
template <class Lanes>
u8* fragment_element(Lanes lane, u32 matrix, u32 row, u32 column, bool transposed) {
  if (transposed) std::swap(row, column);
  return reinterpret_cast<u8*>(&lane(4 * row + column / 2).words[matrix]) + 2 * (column % 2);
}

}  // namespace

void load_global(void* value, const void* address, u32 bytes) {
  check_global("a load", address, bytes);
  std::memcpy(value, address, bytes);
}

void store_global(void* address, const void* value, u32 bytes) {
  check_global("a store", address, bytes);
  ++work_done;
  std::memcpy(address, value, bytes);
}

void store_torn(void* address, const u64* words) {
  check_global("a store", address, 2 * sizeof(u64));
  const auto choice = running->block->grid.random() % 32;
  const auto store_word = [&](std::size_t i) {
    store_global(static_cast<u64*>(address) + i, words + i, sizeof(u64));
  };
  store_word(choice % 2);
  if (choice < 2) poll();
  store_word(1 - choice % 2);
}

void* multicast_copy(const void* address, u32 bytes, u32 copy) {
  if (reinterpret_cast<std::uintptr_t>(address) % bytes != 0)
    fault(text("a multimem access of %u bytes at %p is misaligned", bytes, address));
  const std::vector<void*> copies = global_memory::multicast_copies(address, bytes);
  return copy < copies.size() ? copies[copy] : nullptr;
}

void load_shared(void* value, u32 address, u32 bytes) {
  running->block->shared.load(running->warp->index, value, address, bytes);
}

void store_shared(u32 address, const void* value, u32 bytes) {
  running->block->shared.store(running->warp->index, address, value, bytes);
}

u32 load_shared_relaxed(u32 address) {
  poll();
  u32 word = 0;
  std::memcpy(&word, running->block->shared.atomic_word(running->warp->index, address), 4);
  return word;
}

void store_shared_relaxed(u32 address, u32 word) {
  poll();
  std::memcpy(running->block->shared.atomic_word(running->warp->index, address), &word, 4);
}

void load_matrices(u32* words, u32 row_address, bool transposed) {
  MatrixOperands mine{row_address, words};
  converge("ldmatrix", mine, [&](auto lane) {
    for (u32 i = 0; i < kLanes; ++i) {
      u16 row[8];
      load_shared(row, lane(i).row_address, sizeof row);
      for (u32 column = 0; column < 8; ++column) {
        std::memcpy(fragment_element(lane, i / 8, i % 8, column, transposed), &row[column], 2);
      }
    }
  });
}

void store_matrices(u32 row_address, const u32* words, bool transposed) {
  MatrixOperands mine{row_address, const_cast<u32*>(words)};
  converge("stmatrix", mine, [&](auto lane) {
    for (u32 i = 0; i < kLanes; ++i) {
      u16 row[8];
      for (u32 column = 0; column < 8; ++column) {
        std::memcpy(&row[column], fragment_element(lane, i / 8, i % 8, column, transposed), 2);
      }
      store_shared(lane(i).row_address, row, sizeof row);
    }
  });
}

}  // namespace host_gpu
