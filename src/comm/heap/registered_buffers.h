#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "support/extent.h"

namespace tilewire::comm {

/// The buffers that the PEs of one process have registered, in any team and at any call. Two PEs
/// that took the same memory for their own would overwrite each other's data. Thread-safe.
class RegisteredBuffers : public std::enable_shared_from_this<RegisteredBuffers> {
 public:
  /// Makes `buffer` that of `pe` while the result is held. Throws if a part of it is taken.
  [[nodiscard]] std::shared_ptr<const void> claim(int pe, Extent buffer);

 private:
  struct Claim {
    const std::byte* end;
    int pe;
  };

  std::mutex mutex_;
  std::map<const std::byte*, Claim> claims_;  // by start
};

}  // namespace tilewire::comm
