#include "comm/range_pool.h"

namespace tilewire::comm {

std::shared_ptr<std::byte> RangePool::take(std::size_t bytes) {
  std::size_t offset = 0;
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [next, size] : lent_) {
      if (next - offset >= bytes) break;
      offset = next + size;
    }
    if (bytes_ - offset < bytes) return nullptr;
    lent_[offset] = bytes;
  }
  return {start() + offset, [self = shared_from_this(), offset](std::byte*) {
            const std::lock_guard lock(self->mutex_);
            self->lent_.erase(offset);
          }};
}

}  // namespace tilewire::comm
