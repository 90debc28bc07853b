#include "driver/device.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <utility>

#include "machine/block.h"

namespace host_gpu {
namespace {

/// After this many rounds of nothing but polling, the host's other threads get the processor.
constexpr int kIdleRounds = 16;

bool is_reached(Mark mark) {
  return mark.stream == nullptr || mark.stream->completed >= mark.count;
}

class Dependency : public Work {
 public:
  explicit Dependency(Mark mark) : mark_(mark) {}
  // Only the device's thread changes what this reads.
  bool advance(bool) override { return is_reached(mark_); }

 private:
  Mark mark_;
};

}  // namespace

unsigned setting(const char* name, unsigned fallback) {
  const char* value = std::getenv(name);
  return value != nullptr && std::atoi(value) > 0 ? std::atoi(value) : fallback;
}

Device& Device::instance() {
  static Device* const device = new Device;  // outlives every other thread
  return *device;
}

Device::Device() : whole{setting("TILEWIRE_HOST_GPU_SMS", 32)} {
  default_stream = &create_stream(whole, true);
  std::thread([this] { run(); }).detach();
}

Stream& Device::create_stream(Partition& partition, bool blocking) {
  const std::lock_guard lock(mutex_);
  return *streams_.emplace_back(new Stream{&partition, blocking});
}

Mark Device::append(Stream& stream, std::unique_ptr<Work> work) {
  stream.queue.push_back(std::move(work));
  submitted_.notify_one();
  return {&stream, ++stream.submitted};
}

Mark Device::submit(Stream& stream, std::unique_ptr<Work> work) {
  const std::lock_guard lock(mutex_);
  for (Stream* other : streams_) {
    const bool one_is_default = (&stream == default_stream) != (other == default_stream);
    if (one_is_default && stream.blocking && other->blocking && !other->queue.empty()) {
      append(stream, std::make_unique<Dependency>(Mark{other, other->submitted}));
    }
  }
  return append(stream, std::move(work));
}

void Device::order_after(Stream& stream, Mark mark) {
  submit(stream, std::make_unique<Dependency>(mark));
}

Mark Device::end_of(Stream& stream) {
  const std::lock_guard lock(mutex_);
  return {&stream, stream.submitted};
}

bool Device::reached(Mark mark) {
  const std::lock_guard lock(mutex_);
  return is_reached(mark);
}

void Device::await(Mark mark) {
  std::unique_lock lock(mutex_);
  completed_.wait(lock, [&] { return is_reached(mark); });
}

void Device::await_all() {
  std::unique_lock lock(mutex_);
  std::vector<Mark> marks;
  for (const Stream* stream : streams_) marks.push_back({stream, stream->submitted});
  completed_.wait(lock, [&] { return std::ranges::all_of(marks, is_reached); });
}

std::optional<Fault> Device::take_fault() {
  std::unique_lock lock(mutex_);
  completed_.wait(lock, [&] {
    return !fault_ || std::ranges::all_of(streams_, [](Stream* s) { return s->queue.empty(); });
  });
  return std::exchange(fault_, std::nullopt);
}

void Device::advance(Stream& stream, std::unique_lock<std::mutex>& lock) {
  bool done = true;
  if (!fault_) {
    Work& first = *stream.queue[0];
    Work* second = stream.queue.size() > 1 ? stream.queue[1].get() : nullptr;
    lock.unlock();
    try {
      if (second && second->may_start_early() && first.lets_next_start()) second->advance(false);
      done = first.advance(true);
      lock.lock();
    } catch (const Fault& fault) {
      std::fprintf(stderr, "host GPU: %s\n", fault.message.c_str());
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

void Device::run() {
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
