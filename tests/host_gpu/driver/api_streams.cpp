// libcuda's streams, events and memory.

#include <atomic>
#include <chrono>
#include <cstring>
#include <functional>

#include "driver/api.h"
#include "driver/graph.h"
#include "machine/global_memory.h"

host_gpu::Stream& host_gpu::stream_of(tilewire::driver::Stream handle) {
  Device& device = current_device();
  const auto number = reinterpret_cast<std::uintptr_t>(handle);
  if (number < tilewire::driver::kPerThreadStream) return *device.default_stream;
  if (number > tilewire::driver::kPerThreadStream) return *reinterpret_cast<Stream*>(handle);
  thread_local std::array<Stream*, kMaxDevices> own_streams{};
  Stream*& own = own_streams.at(device.ordinal);
  if (own == nullptr) own = &Scheduler::instance().create_stream(device.whole, true);
  return *own;
}

namespace tilewire::driver {

using host_gpu::check_no_capture_minds;
using host_gpu::check_not_captured;
using host_gpu::current_device;
using host_gpu::kInvalidValue;
using host_gpu::Mark;
using host_gpu::refuse;
using host_gpu::Scheduler;
using host_gpu::stream_of;
namespace memory = host_gpu::global_memory;

using Time = std::chrono::steady_clock::time_point;

struct OpaqueEvent {
  int device = current_device().ordinal;
  std::mutex mutex;
  Mark mark;
  std::shared_ptr<Time> time;

  Mark recorded() {
    const std::lock_guard lock(mutex);
    return mark;
  }
};

namespace {

/// Returns the point after it.
Mark submit(Stream stream, std::function<void()> action) {
  struct Action : host_gpu::Work {
    std::function<void()> run;
    bool advance(bool) override {
      run();
      return true;
    }
  };
  enqueue(stream_of(stream), [action = std::move(action)] {
    auto work = std::make_unique<Action>();
    work->run = action;
    return work;
  });
  return Scheduler::instance().end_of(stream_of(stream));
}

int allocate(void** address, std::size_t bytes, int owner) {
  HOST_GPU_NEEDS_CONTEXT();
  if (const int result = check_no_capture_minds("an allocation")) return result;
  if (bytes == 0) return refuse(kInvalidValue, "cannot allocate zero bytes");
  *address = memory::allocate(bytes, owner);
  return *address != nullptr ? kSuccess : refuse(kOutOfMemory, "out of memory");
}

int check_range(const void* address, std::size_t bytes) {
  if (bytes == 0 || memory::contains(address, bytes)) return kSuccess;
  return refuse(kInvalidValue, host_gpu::text("%zu bytes at %p are not allocated", bytes, address));
}

}  // namespace

int cuMemAlloc_v2(void** address, std::size_t bytes) {
  return allocate(address, bytes, current_device().ordinal);
}

int cuMemFree_v2(void* address) {
  if (const int result = check_no_capture_minds("cuMemFree")) return result;
  // As a card does, even for kernels of other partitions.
  Scheduler::instance().await_all(current_device());
  return memory::release(address) ? kSuccess : refuse(kInvalidValue, "this was not allocated");
}

int cuMemHostAlloc(void** address, std::size_t bytes, unsigned) {
  return allocate(address, bytes, memory::kHost);
}

int cuMemsetD8Async(void* address, unsigned char value, std::size_t bytes, Stream stream) {
  if (const int result = check_range(address, bytes)) return result;
  submit(stream, [=] { std::memset(address, value, bytes); });
  return kSuccess;
}

int cuMemcpyHtoDAsync_v2(void* to, const void* from, std::size_t bytes, Stream stream) {
  if (const int result = check_range(to, bytes)) return result;
  if (memory::contains(from, bytes)) {
    submit(stream, [=] { std::memcpy(to, from, bytes); });
  } else {  // pageable memory is read before the call returns
    submit(stream, [to, staged = std::string(static_cast<const char*>(from), bytes)] {
      staged.copy(static_cast<char*>(to), staged.size());
    });
  }
  return kSuccess;
}

int cuMemcpyDtoHAsync_v2(void* to, const void* from, std::size_t bytes, Stream stream) {
  if (const int result = check_range(from, bytes)) return result;
  const Mark copied = submit(stream, [=] { std::memcpy(to, from, bytes); });
  if (memory::contains(to, bytes)) return kSuccess;
  Scheduler::instance().await(copied);  // pageable memory is written before the call returns
  return host_gpu::report_fault();
}

int cuPointerGetAttribute(void* value, PointerAttribute attribute, const void* address) {
  if (const int result = check_range(address, 1)) return result;
  switch (attribute) {
    case PointerAttribute::device_ordinal:
      *static_cast<int*>(value) = std::max(memory::owner_of(address).value_or(0), 0);
      return kSuccess;
    case PointerAttribute::access:
      *static_cast<int*>(value) =
          memory::is_reached(address, current_device().ordinal) ? kReadAndWrite : 0;
      return kSuccess;
    default: return refuse(kInvalidValue, "the emulator does not know this attribute");
  }
}

int cuStreamCreate(Stream* stream, unsigned flags) {
  HOST_GPU_NEEDS_CONTEXT();
  *stream = reinterpret_cast<Stream>(&Scheduler::instance().create_stream(
      host_gpu::current_partition(), flags != kStreamNonBlocking));
  return kSuccess;
}

int cuStreamSynchronize(Stream stream) {
  if (const int result = check_not_captured(stream_of(stream), "a wait for it")) return result;
  Scheduler::instance().await(submit(stream, [] {}));
  return host_gpu::report_fault();
}

int cuStreamWaitEvent(Stream stream, Event event, unsigned) {
  if (const int result = check_not_captured(stream_of(stream), "an event")) return result;
  Scheduler::instance().order_after(stream_of(stream), event->recorded());
  return kSuccess;
}

int cuEventCreate(Event* event, unsigned) {
  HOST_GPU_NEEDS_CONTEXT();
  *event = new OpaqueEvent;
  return kSuccess;
}

int cuEventDestroy_v2(Event event) {
  delete event;
  return kSuccess;
}

int cuEventRecord(Event event, Stream stream) {
  if (const int result = check_not_captured(stream_of(stream), "an event")) return result;
  if (event->device != stream_of(stream).partition->device) {
    return refuse(host_gpu::kInvalidHandle, "the event and the stream are of different devices");
  }
  const std::lock_guard lock(event->mutex);
  event->time = std::make_shared<Time>();
  event->mark = submit(stream, [time = event->time] { *time = Time::clock::now(); });
  return kSuccess;
}

int cuEventQuery(Event event) {
  if (const int result = check_no_capture_minds("cuEventQuery")) return result;
  return Scheduler::instance().reached(event->recorded()) ? host_gpu::report_fault() : kNotReady;
}

int cuEventElapsedTime(float* milliseconds, Event start, Event end) {
  for (const Event event : {start, end}) {
    if (!event->time) return refuse(kInvalidValue, "the event was never recorded");
    if (const int result = cuEventQuery(event)) return result;
  }
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return kSuccess;
}

}  // namespace tilewire::driver
