#include <nanobind/nanobind.h>

#include <memory>

#include "driver/gpu.h"
#include "gil.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace tilewire::python {
namespace {

/// Times what is put on a stream between `start` and `stop`.
class GpuTimer {
 public:
  GpuTimer(int gpu, std::uintptr_t stream)
      : gpu_(driver::Gpu::get(gpu)), stream_(reinterpret_cast<driver::Stream>(stream)) {
    const driver::ContextScope scope(gpu_);
    int cache_bytes = 0;
    driver::cuda().device_attribute(&cache_bytes, driver::DeviceAttribute::l2_bytes, gpu);
    flush_bytes_ = std::size_t{4} * cache_bytes;
    flusher_ = {gpu_.allocate(flush_bytes_), [&gpu = gpu_](void* address) { gpu.free(address); }};
    for (driver::OwnedEvent* event : {&start_, &stop_}) {
      driver::Event created = nullptr;
      driver::cuda().create_event(&created, 0);
      event->reset(created);
    }
  }

  /// The fill empties L2. It also keeps the GPU busy while the host prepares the launch.
  void start() {
    const driver::ContextScope scope(gpu_);
    driver::cuda().fill_bytes(flusher_.get(), 0, flush_bytes_, stream_);
    driver::cuda().record_event(start_.get(), stream_);
  }

  /// Waits, and returns microseconds.
  double stop() {
    const driver::ContextScope scope(gpu_);
    float milliseconds = 0;
    driver::cuda().record_event(stop_.get(), stream_);
    driver::cuda().synchronize_stream(stream_);
    driver::cuda().elapsed_time(&milliseconds, start_.get(), stop_.get());
    return 1e3 * milliseconds;
  }

 private:
  driver::Gpu& gpu_;
  driver::Stream stream_;
  std::size_t flush_bytes_ = 0;
  std::shared_ptr<void> flusher_;
  driver::OwnedEvent start_;
  driver::OwnedEvent stop_;
};

}  // namespace
}  // namespace tilewire::python

void bind_timer(nb::module_& module) {
  using namespace tilewire::python;

  nb::class_<GpuTimer>(module, "GpuTimer")
      .def(nb::init<int, std::uintptr_t>(), "gpu"_a, "stream"_a)
      .def("start", &GpuTimer::start, kBlocks)
      .def("stop", &GpuTimer::stop, kBlocks);
}
