#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <tuple>

#include "arrays.h"
#include "driver/gpu.h"
#include "gil.h"

namespace nb = nanobind;
using namespace nb::literals;

// Memory for the results and the scratch of `tilewire.ops`, where the caller's library has none.
namespace tilewire::python {
namespace {

driver::Stream as_stream(std::uintptr_t handle) { return reinterpret_cast<driver::Stream>(handle); }

/// A block goes back to the pool of its own stream, so whatever uses it next is ordered after all
/// that used it before, with no event and no call of the driver.
driver::BlockPool& pool_of(driver::Gpu& gpu, driver::Stream stream) {
  static auto& pools = *new std::map<std::pair<int, driver::Stream>, driver::BlockPool>;
  static std::mutex mutex;
  const auto allocate_slab = [&gpu](std::size_t bytes) { return gpu.allocate(bytes); };
  const std::lock_guard lock(mutex);
  return pools.try_emplace({gpu.ordinal, stream}, allocate_slab).first->second;
}

/// `layout` gives the dtype, shape, strides and GPU.
Array allocate_on_gpu(Array layout, std::size_t bytes, std::uintptr_t stream) {
  driver::Gpu& gpu = driver::Gpu::get(layout.device.gpu);
  const driver::ContextScope scope(gpu);
  const driver::Block block = pool_of(gpu, as_stream(stream)).take(bytes);
  if (const driver::Graph graph = driver::capturing_graph(as_stream(stream))) {
    driver::attach_to_graph(graph, block);
  }
  layout.data = block.get();
  layout.owner = block;
  return layout;
}

Array allocate_on_host(Array layout, std::size_t bytes) {
  constexpr std::size_t kAlignment = 256;
  void* memory = std::aligned_alloc(kAlignment, (bytes / kAlignment + 1) * kAlignment);
  if (memory == nullptr) throw std::bad_alloc();
  layout.data = static_cast<std::byte*>(memory);
  layout.owner = std::shared_ptr<void>(memory, [](void* address) { std::free(address); });
  return layout;
}

/// Waits for the stream, and copies through pinned memory: a copy to any other kind would wait in
/// the driver, where it can block another PE's launch.
void read_gpu(int ordinal, std::uintptr_t stream, std::uintptr_t from, std::uintptr_t to,
              std::size_t bytes) {
  constexpr std::size_t kPieceBytes = std::size_t{1} << 20;
  driver::Gpu& gpu = driver::Gpu::get(ordinal);
  const driver::OutsideCapture scope(gpu);
  const driver::Block piece = gpu.pinned_blocks.take(kPieceBytes);
  driver::cuda().synchronize_stream(as_stream(stream));
  for (std::size_t at = 0; at < bytes; at += kPieceBytes) {
    const std::size_t size = std::min(kPieceBytes, bytes - at);
    driver::cuda().copy_to_host(piece.get(), reinterpret_cast<void*>(from + at), size,
                                as_stream(stream));
    driver::cuda().synchronize_stream(as_stream(stream));
    std::memcpy(reinterpret_cast<void*>(to + at), piece.get(), size);
  }
}

int sm_count_of(int ordinal, std::uintptr_t stream) {
  driver::Gpu& gpu = driver::Gpu::get(ordinal);
  const driver::ContextScope scope(gpu);
  return gpu.sm_count_of(as_stream(stream), driver::capturing_graph(as_stream(stream)) != nullptr);
}

}  // namespace
}  // namespace tilewire::python

void bind_memory(nb::module_& module) {
  using namespace tilewire::python;

  module.def("allocate_on_gpu", &allocate_on_gpu, "layout"_a, "bytes"_a, "stream"_a);
  module.def("allocate_on_host", &allocate_on_host, "layout"_a, "bytes"_a);
  module.def("read_gpu", &read_gpu, "gpu"_a, "stream"_a, "source"_a, "target"_a, "bytes"_a,
             kBlocks);
  module.def("sm_count_of", &sm_count_of, "gpu"_a, "stream"_a);
  module.def(
      "is_capturing",
      [](int gpu, std::uintptr_t stream) {
        const tilewire::driver::ContextScope scope(tilewire::driver::Gpu::get(gpu));
        return tilewire::driver::capturing_graph(as_stream(stream)) != nullptr;
      },
      "gpu"_a, "stream"_a);
}
