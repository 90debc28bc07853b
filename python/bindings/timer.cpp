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
  GpuTimer(int gpu, std::uintptr_t stream, bool flush_l2)
      : gpu_(driver::Gpu::get(gpu)), stream_(reinterpret_cast<driver::Stream>(stream)) {
    const driver::ContextScope scope(gpu_);
    if (flush_l2) {
      int cache_bytes = 0;
      driver::cuda().device_attribute(&cache_bytes, driver::DeviceAttribute::l2_bytes, gpu);
      fill_bytes_ = std::size_t{4} * cache_bytes;
      filled_ = {gpu_.allocate(fill_bytes_), [&gpu = gpu_](void* address) { gpu.free(address); }};
    } else {
      // A little of the host's memory takes about as long to fill, and leaves L2 warm.
      fill_bytes_ = std::size_t{2} << 20;
      filled_ = gpu_.pinned_blocks.take(fill_bytes_);
    }
    for (driver::OwnedEvent* event : {&start_, &stop_}) {
      driver::Event created = nullptr;
      driver::cuda().create_event(&created, 0);
      event->reset(created);
    }
  }

  /// The fill keeps the GPU busy while the host prepares the launch, and with `flush_l2` empties
  /// L2.
  void start() {
    const driver::ContextScope scope(gpu_);
    driver::cuda().fill_bytes(filled_.get(), 0, fill_bytes_, stream_);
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
  std::size_t fill_bytes_ = 0;
  std::shared_ptr<void> filled_;
  driver::OwnedEvent start_;
  driver::OwnedEvent stop_;
};

}  // namespace
}  // namespace tilewire::python

void bind_timer(nb::module_& module) {
  using namespace tilewire::python;

  nb::class_<GpuTimer>(module, "GpuTimer")
      .def(nb::init<int, std::uintptr_t, bool>(), "gpu"_a, "stream"_a, "flush_l2"_a = true)
      .def("start", &GpuTimer::start, kBlocks)
      .def("stop", &GpuTimer::stop, kBlocks);
}
