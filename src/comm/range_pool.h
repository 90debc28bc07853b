#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>

namespace tilewire::comm {

/// Lends parts of one run of memory. Where a part lies depends only on which are out, so PEs that
/// take and drop alike get the same places. It is thread-safe, and its parts keep it alive.
class RangePool : public std::enable_shared_from_this<RangePool> {
 public:
  RangePool(std::shared_ptr<std::byte> memory, std::size_t bytes)
      : memory_(std::move(memory)), bytes_(bytes) {}

  [[nodiscard]] std::byte* start() const { return memory_.get(); }

  /// The lowest free part of `bytes`, which must not be zero; null if there is none.
  std::shared_ptr<std::byte> take(std::size_t bytes);

 private:
  std::shared_ptr<std::byte> memory_;
  std::size_t bytes_;
  std::mutex mutex_;
  std::map<std::size_t, std::size_t> lent_;  // offset to size
};

}  // namespace tilewire::comm
