#include "runtime/gpu_resources.h"

#include <atomic>
#include <bit>
#include <cstring>

#include "cuda/launch/interface.h"
#include "driver/nvshmem.h"
#include "support/format.h"

namespace tilewire::runtime {
namespace {

/// As many as the kernels that a GPU can run at once.
constexpr unsigned kCountersInRing = 128;
using Counter = std::array<std::uint32_t, 2>;

/// A launch that needs more stack than any before it would wait for the GPU to be idle.
void grow_stack_for(driver::Function function) {
  int needed = 0;
  std::size_t present = 0;
  driver::cuda().function_attribute(&needed, driver::FunctionAttribute::local_bytes, function);
  driver::cuda().get_limit(&present, driver::Limit::stack_bytes);
  if (static_cast<std::size_t>(needed) > present) {
    driver::cuda().set_limit(driver::Limit::stack_bytes, needed);
  }
}

driver::MapType map_type(const cuda::TensorMapRequest& request) {
  using enum driver::MapType;
  switch (request.dtype) {
    case DType::uint16: return uint16;
    case DType::uint32: return uint32;
    case DType::uint64: return uint64;
    case DType::float16: return float16;
    case DType::float32: return float32;
    case DType::bfloat16: return bfloat16;
    case DType::tfloat32: return tfloat32;
    default: return uint8;
  }
}

driver::MapSwizzle map_swizzle(int bytes) {
  return static_cast<driver::MapSwizzle>(std::bit_width<unsigned>(bytes / 32));
}

}  // namespace

GpuResources& GpuResources::get(int ordinal) {
  static std::array<std::atomic<GpuResources*>, driver::kMaxGpus> all;
  static std::mutex mutex;
  driver::Gpu& gpu = driver::Gpu::get(ordinal);
  if (GpuResources* resources = all[ordinal].load(std::memory_order_acquire)) return *resources;
  const std::lock_guard lock(mutex);
  if (!all[ordinal]) all[ordinal] = new GpuResources(gpu);
  return *all[ordinal];
}

GpuResources::GpuResources(driver::Gpu& its_gpu)
    : gpu(its_gpu), nowhere_(gpu.zeroed_blocks.take(512)) {}

const LoadedFunction& GpuResources::load(const cuda::Program& program) {
  const std::string key =
      format("{} {} {} ", program.entry, program.threads, program.shared_bytes) +
      program.binary.cubin;
  const std::lock_guard lock(load_mutex_);
  if (const auto found = functions_.find(key); found != functions_.end()) return found->second;

  const driver::Cuda& cuda = driver::cuda();
  const driver::OutsideCapture scope(gpu);
  driver::Module module = nullptr;
  LoadedFunction loaded;
  cuda.load_module(&module, program.binary.cubin.data());
  if (program.interface->calls_nvshmem && driver::nvshmem().init_module(module) != 0)
    throw Error(ErrorKind::comm, "NVSHMEM refused the kernel's code; it has printed the reason");
  cuda.module_function(&loaded.function, module, program.entry.c_str());
  cuda.load_function(loaded.function);
  cuda.set_function_attribute(loaded.function, driver::FunctionAttribute::max_dynamic_shared_bytes,
                              program.shared_bytes);
  grow_stack_for(loaded.function);
  cuda.blocks_per_sm(&loaded.blocks_per_sm, loaded.function, program.threads, program.shared_bytes);
  if (loaded.blocks_per_sm == 0) {
    throw Error(
        ErrorKind::internal,
        format("A block of {} threads, {} registers and {} shared bytes does not fit {}",
               program.threads, program.registers, program.shared_bytes, gpu.properties.name));
  }
  return functions_.emplace(key, loaded).first->second;
}

GpuResources::StreamKey GpuResources::key_of(driver::Stream stream) {
  const bool per_thread = reinterpret_cast<std::uintptr_t>(stream) == driver::kPerThreadStream;
  return {stream, per_thread ? std::this_thread::get_id() : std::thread::id()};
}

void* GpuResources::workspace(std::size_t bytes, driver::Stream stream, driver::Graph graph) {
  if (graph) {
    const driver::Block own = gpu.device_blocks.take(bytes);
    driver::attach_to_graph(graph, own);
    return own.get();
  }
  const std::lock_guard lock(mutex_);
  // Another thread may be about to launch with a smaller one, so none is ever given back.
  driver::Block& memory = workspaces_[{key_of(stream), std::bit_ceil(bytes)}];
  if (!memory) memory = gpu.device_blocks.take(bytes);
  return memory.get();
}

std::uint32_t* GpuResources::counter(driver::Stream stream, driver::Graph graph) {
  if (graph) {
    const driver::Block own = gpu.zeroed_blocks.take(sizeof(Counter));
    driver::attach_to_graph(graph, own);
    return reinterpret_cast<std::uint32_t*>(own.get());
  }
  const std::lock_guard lock(mutex_);
  CounterRing& ring = counters_[key_of(stream)];
  if (!ring.words) ring.words = gpu.zeroed_blocks.take(kCountersInRing * sizeof(Counter));
  return reinterpret_cast<Counter*>(ring.words.get())[ring.launches++ % kCountersInRing].data();
}

std::shared_ptr<const void> GpuResources::upload(std::span<const std::int64_t> words,
                                                 driver::Stream stream) {
  // In a graph the copy becomes a node, which reads the pinned block at every replay.
  const auto blocks = std::make_shared<std::array<driver::Block, 2>>(std::array{
      gpu.pinned_blocks.take(words.size_bytes()), gpu.device_blocks.take(words.size_bytes())});
  const auto& [on_host, on_device] = *blocks;
  std::memcpy(on_host.get(), words.data(), words.size_bytes());
  driver::cuda().copy_to_device(on_device.get(), on_host.get(), words.size_bytes(), stream);
  return {blocks, on_device.get()};
}

void GpuResources::keep(std::shared_ptr<const void> memory, driver::Stream stream,
                        driver::Graph graph) {
  if (graph) return driver::attach_to_graph(graph, std::move(memory));
  const driver::OutsideCapture scope(gpu);
  driver::OwnedEvent event;
  {
    const std::lock_guard lock(mutex_);
    while (!in_flight_.empty() &&
           driver::cuda().query_event.attempt(in_flight_.front().done.get()) == driver::kSuccess) {
      event = std::move(in_flight_.front().done);
      in_flight_.pop_front();
    }
  }
  if (!event) event = driver::make_event();
  driver::cuda().record_event(event.get(), stream);
  const std::lock_guard lock(mutex_);
  in_flight_.push_back({std::move(event), std::move(memory)});
}

void encode_tensor_map(const cuda::TensorMapRequest& request, device::TensorMap& map) {
  struct Entry {
    device::TensorMap map;
    cuda::TensorMapRequest request;
  };
  constexpr int kIndexBits = 6;
  thread_local std::vector<Entry> cache(1 << kIndexBits);

  const std::uint64_t mixed = reinterpret_cast<std::uintptr_t>(request.address) + request.box[0] +
                              31 * request.box[1] + 977 * request.extents[0];
  Entry& entry = cache[mixed * 0x9e3779b97f4a7c15 >> (64 - kIndexBits)];
  if (entry.request == request) {
    map = entry.map;
    return;
  }
  constexpr std::array<std::uint32_t, 5> kElementStrides{1, 1, 1, 1, 1};
  driver::cuda().encode_tensor_map(
      &map, map_type(request), request.rank, request.address, request.extents.data(),
      request.stride_bytes.data(), request.box.data(), kElementStrides.data(), /*interleave=*/0,
      map_swizzle(request.swizzle_bytes), driver::MapPromotion::bytes_128, /*fill=*/0);
  entry = {map, request};
}

}  // namespace tilewire::runtime
