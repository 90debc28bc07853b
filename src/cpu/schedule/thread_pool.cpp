#include "cpu/schedule/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <string_view>
#include <system_error>
#include <thread>

#include "support/format.h"
#include "tilewire/error.h"

namespace tilewire::cpu {
namespace {

int choose_thread_count() {
  constexpr int kMostThreads = 1024;
  const char* setting = std::getenv("TILEWIRE_CPU_THREADS");
  if (setting == nullptr || *setting == 0) return usable_cores();
  const std::string_view text = setting;
  int count = 0;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), count).ptr;
  if (*end != 0 || count < 1 || count > kMostThreads) {
    throw Error(ErrorKind::argument_value,
                format("TILEWIRE_CPU_THREADS is '{}'; it must be a number from 1 to {}", text,
                       kMostThreads));
  }
  return count;
}

}  // namespace

int usable_cores() {
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

int thread_count() {
  static const int count = choose_thread_count();
  return count;
}

/// Never destroyed, so that a launch on another thread cannot outlive it when the process exits.
class ThreadPool {
 public:
  static ThreadPool& instance() {
    static std::atomic<ThreadPool*> current = [] {
      // A child has none of the threads, and the lock may be held for ever: it starts afresh.
      pthread_atfork(nullptr, nullptr, [] { current = new ThreadPool; });
      return new ThreadPool;
    }();
    return *current;
  }

  void offer(SharedWork& work, int helpers) {
    const std::lock_guard lock(mutex_);
    helpers = std::min(helpers, thread_count() - 1 - work.helping_);
    if (helpers <= work.wanted_) return;
    if (work.wanted_ == 0) offers_.push_back(&work);
    work.wanted_ = helpers;
    for (int i = 0; i < helpers; ++i) offered_.notify_one();
    start_threads(helpers - (threads_ - busy_));
  }

  void withdraw(SharedWork& work) {
    std::unique_lock lock(mutex_);
    std::erase(offers_, &work);
    work.wanted_ = 0;
    helped_.wait(lock, [&] { return work.helping_ == 0; });
  }

 private:
  void start_threads(int count) {
    try {
      for (; count > 0 && threads_ < thread_count() - 1; --count, ++threads_) {
        std::thread([this] { serve(); }).detach();
      }
    } catch (const std::system_error&) {
      // The system has no more threads to give, and the launch goes on with fewer.
    }
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      offered_.wait(lock, [this] { return !offers_.empty(); });
      SharedWork& work = *offers_.front();
      offers_.pop_front();
      if (--work.wanted_ > 0) offers_.push_back(&work);
      ++work.helping_;
      ++busy_;
      lock.unlock();
      work.help();
      lock.lock();
      --busy_;
      if (--work.helping_ == 0) helped_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable offered_;
  std::condition_variable helped_;
  std::deque<SharedWork*> offers_;  // those that want helpers
  int threads_ = 0;
  int busy_ = 0;
};

void SharedWork::offer(int helpers) {
  if (helpers <= 0 || thread_count() == 1) return;
  offered_ = true;
  ThreadPool::instance().offer(*this, helpers);
}

void SharedWork::withdraw() {
  if (offered_) ThreadPool::instance().withdraw(*this);
  offered_ = false;
}

}  // namespace tilewire::cpu
