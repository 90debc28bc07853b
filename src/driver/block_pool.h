#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace tilewire::driver {

/// Memory on loan from a pool. Dropping it calls no CUDA function, so it neither waits for a
/// spinning kernel nor breaks the rules of a graph's destructor.
using Block = std::shared_ptr<std::byte>;

/// Cuts slabs into blocks whose sizes are powers of two, and keeps them for reuse. It must outlive
/// its blocks.
class BlockPool {
 public:
  static constexpr std::size_t kSmallestBlock = 512;

  explicit BlockPool(std::function<void*(std::size_t)> allocate_slab)
      : allocate_slab_(std::move(allocate_slab)) {}

  Block take(std::size_t bytes);

 private:
  std::function<void*(std::size_t)> allocate_slab_;
  std::mutex mutex_;
  std::map<std::size_t, std::vector<std::byte*>> free_blocks_;
};

}  // namespace tilewire::driver
