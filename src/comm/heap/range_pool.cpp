#include "comm/heap/range_pool.h"

namespace tilewire::comm {

std::shared_ptr<std::byte> RangePool::take(std::size_t bytes) {
  std::unique_lock lock(mutex_);
  const auto fit = gaps_by_size_.lower_bound({bytes, 0});
  if (fit == gaps_by_size_.end()) return nullptr;
  const std::size_t offset = fit->second;
  add_gap(offset + bytes, remove_gap(offset) - bytes);
  lock.unlock();
  return {start() + offset, [self = shared_from_this(), offset, bytes](std::byte*) {
            self->give_back(offset, bytes);
          }};
}

void RangePool::give_back(std::size_t offset, std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (gaps_.contains(offset + bytes)) bytes += remove_gap(offset + bytes);
  if (const auto after = gaps_.lower_bound(offset); after != gaps_.begin()) {
    const auto [before, size] = *std::prev(after);
    if (before + size == offset) {
      offset = before;
      bytes += remove_gap(before);
    }
  }
  add_gap(offset, bytes);
}

void RangePool::add_gap(std::size_t offset, std::size_t bytes) {
  if (bytes == 0) return;
  gaps_[offset] = bytes;
  gaps_by_size_.emplace(bytes, offset);
}

std::size_t RangePool::remove_gap(std::size_t offset) {
  const std::size_t bytes = gaps_.extract(offset).mapped();
  gaps_by_size_.erase({bytes, offset});
  return bytes;
}

}  // namespace tilewire::comm
