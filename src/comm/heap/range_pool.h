#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <set>

namespace tilewire::comm {

/// Lends parts of one run of memory. Where a part lies depends only on which are out, so PEs that
/// take and drop alike get the same places. It is thread-safe, and its parts keep it alive.
class RangePool : public std::enable_shared_from_this<RangePool> {
 public:
  RangePool(std::shared_ptr<std::byte> memory, std::size_t bytes) : memory_(std::move(memory)) {
    add_gap(0, bytes);
  }

  [[nodiscard]] std::byte* start() const { return memory_.get(); }

  /// The best fit for `bytes`, which must not be zero; null if there is none.
  std::shared_ptr<std::byte> take(std::size_t bytes);

 private:
  void give_back(std::size_t offset, std::size_t bytes);
  void add_gap(std::size_t offset, std::size_t bytes);
  /// Gives its size.
  std::size_t remove_gap(std::size_t offset);

  std::shared_ptr<std::byte> memory_;
  std::mutex mutex_;
  std::map<std::size_t, std::size_t> gaps_;                     // offset to size; no two touch
  std::set<std::pair<std::size_t, std::size_t>> gaps_by_size_;  // size and offset
};

}  // namespace tilewire::comm
