#include "driver/block_pool.h"

#include <algorithm>
#include <bit>

namespace tilewire::driver {

Block BlockPool::take(std::size_t bytes) {
  constexpr std::size_t kSlabBytes = 1 << 20;
  const std::size_t size = std::bit_ceil(std::max(bytes, kSmallestBlock));
  std::unique_lock lock(mutex_);
  std::vector<std::byte*>& blocks = free_blocks_[size];
  if (blocks.empty()) {
    // The driver may return blocks from a thread of its own, so it is never called under the lock.
    lock.unlock();
    const std::size_t slab_bytes = std::max(size, kSlabBytes);
    auto* slab = static_cast<std::byte*>(allocate_slab_(slab_bytes));
    lock.lock();
    for (std::size_t at = 0; at < slab_bytes; at += size) blocks.push_back(slab + at);
  }
  std::byte* block = blocks.back();
  blocks.pop_back();
  lock.unlock();
  return {block, [this, &blocks](std::byte* returned) {
            const std::lock_guard guard(mutex_);
            blocks.push_back(returned);
          }};
}

}  // namespace tilewire::driver
