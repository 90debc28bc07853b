// libcuda's streams, events and memory.

#include <atomic>
#include <chrono>
#include <cstring>
#include <functional>

#include "driver/api.h"
#include "machine/global_memory.h"

host_gpu::Stream& host_gpu::stream_of(tilewire::driver::Stream handle) {
  Device& device = Device::instance();
  const auto number = reinterpret_cast<std::uintptr_t>(handle);
  if (number < tilewire::driver::kPerThreadStream) return *device.default_stream;
  if (number > tilewire::driver::kPerThreadStream) return *reinterpret_cast<Stream*>(handle);
  thread_local Stream& own = device.create_stream(device.whole, true);
  return own;
}

namespace tilewire::driver {

using host_gpu::Device;
using host_gpu::kInvalidValue;
using host_gpu::Mark;
using host_gpu::refuse;
using host_gpu::stream_of;
namespace memory = host_gpu::global_memory;

using Time = std::chrono::steady_clock::time_point;

struct OpaqueEvent {
  std::mutex mutex;
  Mark mark;
  std::shared_ptr<Time> time;

  Mark recorded() {
    const std::lock_guard lock(mutex);
    return mark;
  }
};

namespace {

Mark submit(Stream stream, std::function<void()> action) {
  struct Action : host_gpu::Work {
    std::function<void()> run;
    bool advance(bool) override {
      run();
      return true;
    }
  };
  auto work = std::make_unique<Action>();
  work->run = std::move(action);
  return Device::instance().submit(stream_of(stream), std::move(work));
}

int check_range(const void* address, std::size_t bytes) {
  if (bytes == 0 || memory::contains(address, bytes)) return kSuccess;
  return refuse(kInvalidValue, host_gpu::text("%zu bytes at %p are not allocated", bytes, address));
}

}  // namespace

int cuMemAlloc_v2(void** address, std::size_t bytes) {
  HOST_GPU_NEEDS_CONTEXT();
  if (bytes == 0) return refuse(kInvalidValue, "cannot allocate zero bytes");
  *address = memory::allocate(bytes);
  return *address != nullptr ? kSuccess : refuse(kOutOfMemory, "out of memory");
}

int cuMemFree_v2(void* address) {
  Device::instance().await_all();  // as a card does, even for kernels of other partitions
  return memory::release(address) ? kSuccess : refuse(kInvalidValue, "this was not allocated");
}

int cuMemHostAlloc(void** address, std::size_t bytes, unsigned) {
  return cuMemAlloc_v2(address, bytes);
}

int cuMemFreeHost(void* address) { return cuMemFree_v2(address); }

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
  Device::instance().await(copied);  // pageable memory is written before the call returns
  return host_gpu::report_fault();
}

int cuPointerGetAttribute(void* value, PointerAttribute attribute, const void* address) {
  if (attribute != PointerAttribute::device_ordinal) {
    return refuse(kInvalidValue, "the host version does not know this attribute");
  }
  *static_cast<int*>(value) = 0;
  return check_range(address, 1);
}

int cuStreamCreate(Stream* stream, unsigned flags) {
  HOST_GPU_NEEDS_CONTEXT();
  Device& device = Device::instance();
  *stream =
      reinterpret_cast<Stream>(&device.create_stream(device.whole, flags != kStreamNonBlocking));
  return kSuccess;
}

int cuStreamSynchronize(Stream stream) {
  Device::instance().await(submit(stream, [] {}));
  return host_gpu::report_fault();
}

int cuStreamWaitEvent(Stream stream, Event event, unsigned) {
  Device::instance().order_after(stream_of(stream), event->recorded());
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
  const std::lock_guard lock(event->mutex);
  event->time = std::make_shared<Time>();
  event->mark = submit(stream, [time = event->time] { *time = Time::clock::now(); });
  return kSuccess;
}

int cuEventQuery(Event event) {
  return Device::instance().reached(event->recorded()) ? host_gpu::report_fault() : kNotReady;
}

int cuEventSynchronize(Event event) {
  Device::instance().await(event->recorded());
  return host_gpu::report_fault();
}

int cuEventElapsedTime(float* milliseconds, Event start, Event end) {
  for (const Event event : {start, end}) {
    if (!event->time) return refuse(kInvalidValue, "the event was never recorded");
    if (const int result = cuEventQuery(event)) return result;
  }
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return kSuccess;
}

// There are no graphs, so nothing is ever being captured.

int cuStreamGetCaptureInfo_v2(Stream, CaptureStatus* status, std::uint64_t*, Graph*, const void**,
                              std::size_t*) {
  *status = CaptureStatus::none;
  return kSuccess;
}

int cuThreadExchangeStreamCaptureMode(CaptureMode* mode) {
  thread_local CaptureMode current = CaptureMode::global;
  std::swap(*mode, current);
  return kSuccess;
}

}  // namespace tilewire::driver
