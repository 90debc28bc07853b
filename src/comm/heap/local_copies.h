#pragma once

#include <memory>
#include <mutex>

#include "comm/heap/allocator.h"

namespace tilewire::comm {

/// Where the PEs of one process hand each other their copies of a new allocation, so that each
/// holds them all. Thread-safe.
class LocalCopies {
 public:
  explicit LocalCopies(int n_pes) : copies_(n_pes) {}

  /// `memory` is the copy of `pe` while the result is held.
  [[nodiscard]] std::shared_ptr<void> publish(int pe, std::shared_ptr<std::byte> memory) {
    set(pe, std::move(memory));
    return {nullptr, [this, pe](void*) { set(pe, nullptr); }};
  }

  [[nodiscard]] Copies of(const Members& members) {
    const std::lock_guard lock(mutex_);
    Copies copies(members.size);
    for (int rank = 0; rank < members.size; ++rank) copies[rank] = copies_[members[rank]];
    return copies;
  }

 private:
  /// What it replaces is freed outside the lock.
  void set(int pe, std::shared_ptr<std::byte> memory) {
    const std::lock_guard lock(mutex_);
    copies_[pe].swap(memory);
  }

  std::mutex mutex_;
  Copies copies_;  // by PE
};

}  // namespace tilewire::comm
