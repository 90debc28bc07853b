#include "comm/heap/registered_buffers.h"

#include "support/format.h"
#include "tilewire/error.h"

namespace tilewire::comm {

std::shared_ptr<const void> RegisteredBuffers::claim(int pe, Extent buffer) {
  const std::byte* end = buffer.start + buffer.bytes;
  const std::lock_guard lock(mutex_);
  if (const auto after = claims_.lower_bound(end); after != claims_.begin()) {
    if (const Claim& before = std::prev(after)->second; before.end > buffer.start) {
      throw Error(ErrorKind::comm,
                  format("its buffer overlaps one that PE {} has registered; each PE needs its own",
                         before.pe));
    }
  }
  claims_[buffer.start] = {end, pe};
  return {buffer.start, [self = shared_from_this()](const std::byte* start) {
            const std::lock_guard guard(self->mutex_);
            self->claims_.erase(start);
          }};
}

}  // namespace tilewire::comm
