#pragma once

#include <mutex>
#include <thread>

namespace tilewire::cpu::check {

/// A mutex that is taken for every access and held for far less time than a thread takes to sleep
/// and be woken. So a thread that finds it taken tries again for a while before it sleeps.
class AdaptiveMutex {
 public:
  void lock() {
    for (int attempt = 0; attempt < kAttempts; ++attempt) {
      if (mutex_.try_lock()) return;
      // The holder may be waiting for this very core.
      std::this_thread::yield();
    }
    mutex_.lock();
  }

  void unlock() { mutex_.unlock(); }

 private:
  static constexpr int kAttempts = 100;

  std::mutex mutex_;
};

}  // namespace tilewire::cpu::check
