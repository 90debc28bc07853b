#include "driver/scheduler.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <utility>

#include "machine/block.h"
#include "machine/global_memory.h"

namespace host_gpu {
namespace {

/// After this many rounds of nothing but polling, the host's other threads get the processor.
constexpr int kIdleRounds = 16;

bool is_reached(Mark mark) {
  return mark.stream == nullptr || mark.stream->completed >= mark.count;
}

class FileLock {
 public:
  explicit FileLock(int file) : file_(file) {
    if (file_ >= 0) flock(file_, LOCK_EX);
  }
  ~FileLock() {
    if (file_ >= 0) flock(file_, LOCK_UN);
  }

 private:
  int file_;
};

class Dependency : public Work {
 public:
  explicit Dependency(Mark mark) : mark_(mark) {}
  // Only the scheduler's thread changes what this reads.
  bool advance(bool) override { return is_reached(mark_); }

 private:
  Mark mark_;
};

}  // namespace

unsigned setting(const char* name, unsigned fallback) {
  const char* value = std::getenv(name);
  return value != nullptr && std::atoi(value) > 0 ? std::atoi(value) : fallback;
}

Scheduler& Scheduler::instance() {
  static Scheduler* const scheduler = new Scheduler;  // outlives every other thread
  return *scheduler;
}

Scheduler::Scheduler() {
  for (int ordinal = 0; ordinal < kMaxDevices; ++ordinal) {
    Device& device =
        devices.at(ordinal) = {ordinal, {ordinal, setting("TILEWIRE_HOST_GPU_SMS", 40)}};
    device.default_stream = &create_stream(device.whole, true);
  }
  std::thread([this] { run(); }).detach();
}

Stream& Scheduler::create_stream(Partition& partition, bool blocking) {
  const std::lock_guard lock(mutex_);
  return *streams_.emplace_back(new Stream{&partition, blocking});
}

Mark Scheduler::append(Stream& stream, std::unique_ptr<Work> work) {
  stream.queue.push_back(std::move(work));
  submitted_.notify_one();
  return {&stream, ++stream.submitted};
}

Mark Scheduler::submit(Stream& stream, std::unique_ptr<Work> work) {
  const std::lock_guard lock(mutex_);
  const Stream* default_stream = devices.at(stream.partition->device).default_stream;
  for (Stream* other : streams_) {
    if (other->partition->device != stream.partition->device) continue;
    const bool one_is_default = (&stream == default_stream) != (other == default_stream);
    if (one_is_default && stream.blocking && other->blocking && !other->queue.empty()) {
      append(stream, std::make_unique<Dependency>(Mark{other, other->submitted}));
    }
  }
  return append(stream, std::move(work));
}

void Scheduler::order_after(Stream& stream, Mark mark) {
  submit(stream, std::make_unique<Dependency>(mark));
}

Mark Scheduler::end_of(Stream& stream) {
  const std::lock_guard lock(mutex_);
  return {&stream, stream.submitted};
}

bool Scheduler::reached(Mark mark) {
  const std::lock_guard lock(mutex_);
  return is_reached(mark);
}

void Scheduler::await(Mark mark) {
  std::unique_lock lock(mutex_);
  completed_.wait(lock, [&] { return is_reached(mark); });
}

void Scheduler::await_all(const Device& device) {
  std::unique_lock lock(mutex_);
  std::vector<Mark> marks;
  for (const Stream* stream : streams_) {
    if (stream->partition->device == device.ordinal) marks.push_back({stream, stream->submitted});
  }
  completed_.wait(lock, [&] { return std::ranges::all_of(marks, is_reached); });
}

void Scheduler::serialise_with_other_processes() {
  const std::lock_guard lock(mutex_);
  Dl_info library{};
  if (lock_file_ < 0 && dladdr(reinterpret_cast<void*>(&setting), &library) != 0) {
    lock_file_ = open(library.dli_fname, O_RDONLY | O_CLOEXEC);
  }
}

std::optional<Fault> Scheduler::take_fault() {
  std::unique_lock lock(mutex_);
  completed_.wait(lock, [&] {
    return !fault_ || std::ranges::all_of(streams_, [](Stream* s) { return s->queue.empty(); });
  });
  return std::exchange(fault_, std::nullopt);
}

void Scheduler::advance(Stream& stream, std::unique_lock<std::mutex>& lock) {
  bool done = true;
  if (!fault_) {
    Work& first = *stream.queue[0];
    Work* second = stream.queue.size() > 1 ? stream.queue[1].get() : nullptr;
    lock.unlock();
    global_memory::running_device = stream.partition->device;
    try {
      const FileLock file_lock(lock_file_);
      if (second && second->may_start_early() && first.lets_next_start()) second->advance(false);
      done = first.advance(true);
      lock.lock();
    } catch (const Fault& fault) {
      std::fprintf(stderr, "GPU emulator: %s\n", fault.message.c_str());
      lock.lock();
      fault_ = fault;
    }
  }
  if (!done) return;
  stream.queue.pop_front();
  ++stream.completed;
  ++work_done;
  completed_.notify_all();
}

void Scheduler::run() {
  std::unique_lock lock(mutex_);
  for (int idle_rounds = 0;;) {
    const u64 work_before = work_done;
    bool any = false;
    // By index, since streams are created while the lock is open.
    for (std::size_t i = 0; i < streams_.size(); ++i) {
      if (streams_[i]->queue.empty()) continue;
      any = true;
      advance(*streams_[i], lock);
    }
    idle_rounds = work_done == work_before ? idle_rounds + 1 : 0;
    if (!any) {
      submitted_.wait(lock);
    } else if (idle_rounds > kIdleRounds) {
      submitted_.wait_for(lock, std::chrono::microseconds(200));
    }
  }
}

}  // namespace host_gpu
