#include "driver/virtual_memory.h"

#include <algorithm>

namespace tilewire::driver {
namespace {

MemoryProperties properties_of(const Gpu& gpu, HandleType shared_by) {
  return {.shared_by = shared_by, .location = {.device = gpu.ordinal}};
}

MulticastProperties multicast_properties(std::size_t bytes, HandleType shared_by, int gpus) {
  return {static_cast<unsigned>(gpus), bytes, static_cast<unsigned long long>(shared_by)};
}

}  // namespace

std::size_t VirtualMemory::granularity(const Gpu& gpu, HandleType shared_by, int multicast_gpus) {
  const OutsideCapture scope(gpu);
  std::size_t of_memory = 0;
  const MemoryProperties properties = properties_of(gpu, shared_by);
  cuda().memory_granularity(&of_memory, &properties, Granularity::recommended);
  if (multicast_gpus == 0) return of_memory;
  // The recommended one is hundreds of megabytes.
  std::size_t of_multicast = 0;
  const MulticastProperties multicast = multicast_properties(of_memory, shared_by, multicast_gpus);
  cuda().multicast_granularity(&of_multicast, &multicast, Granularity::minimum);
  return std::max(of_memory, of_multicast);
}

VirtualMemory::Pointer VirtualMemory::create(Gpu& gpu, std::size_t bytes, HandleType shared_by) {
  const OutsideCapture scope(gpu);
  const MemoryProperties properties = properties_of(gpu, shared_by);
  MemoryHandle handle = 0;
  cuda().create_memory(&handle, bytes, &properties, 0);
  return Pointer(new VirtualMemory(gpu, bytes, handle));
}

VirtualMemory::Pointer VirtualMemory::create_multicast(Gpu& gpu, std::size_t bytes,
                                                       HandleType shared_by, int gpus) {
  const OutsideCapture scope(gpu);
  const MulticastProperties properties = multicast_properties(bytes, shared_by, gpus);
  MemoryHandle handle = 0;
  cuda().create_multicast(&handle, &properties);
  return Pointer(new VirtualMemory(gpu, bytes, handle));
}

VirtualMemory::Pointer VirtualMemory::import(Gpu& gpu, std::size_t bytes, void* exported,
                                             HandleType type) {
  const OutsideCapture scope(gpu);
  MemoryHandle handle = 0;
  cuda().import_memory(&handle, exported, type);
  return Pointer(new VirtualMemory(gpu, bytes, handle));
}

VirtualMemory::Pointer VirtualMemory::import(Gpu& gpu, std::size_t bytes, int descriptor) {
  return import(gpu, bytes, reinterpret_cast<void*>(std::intptr_t{descriptor}),
                HandleType::descriptor);
}

VirtualMemory::Pointer VirtualMemory::import(Gpu& gpu, std::size_t bytes, FabricHandle handle) {
  return import(gpu, bytes, &handle, HandleType::fabric);
}

VirtualMemory::~VirtualMemory() {
  gpu_.release([handle = handle_, bound = bound_, bytes = bytes_, device = gpu_.ordinal] {
    if (bound) cuda().unbind_multicast.attempt(handle, device, 0, bytes);
    cuda().release_memory(handle);
  });
}

int VirtualMemory::export_descriptor() const {
  const OutsideCapture scope(gpu_);
  int descriptor = -1;
  cuda().export_memory(&descriptor, handle_, HandleType::descriptor, 0);
  return descriptor;
}

FabricHandle VirtualMemory::export_fabric_handle() const {
  const OutsideCapture scope(gpu_);
  FabricHandle exported{};
  cuda().export_memory(&exported, handle_, HandleType::fabric, 0);
  return exported;
}

std::shared_ptr<std::byte> VirtualMemory::map() {
  const OutsideCapture scope(gpu_);
  void* address = nullptr;
  cuda().reserve_addresses(&address, bytes_, 0, nullptr, 0);
  if (const int result = cuda().map_memory.attempt(address, bytes_, 0, handle_, 0)) {
    cuda().free_addresses.attempt(address, bytes_);
    cuda().map_memory.check(result);
  }
  const auto unmap = [self = shared_from_this()](std::byte* mapped) mutable {
    Gpu& gpu = self->gpu_;
    gpu.release([mapped, memory = std::move(self)] {
      cuda().unmap_memory(mapped, memory->bytes_);
      cuda().free_addresses(mapped, memory->bytes_);
    });
  };
  std::shared_ptr<std::byte> mapping(static_cast<std::byte*>(address), unmap);
  const MemoryAccess access{{.device = gpu_.ordinal}, kReadAndWrite};
  cuda().set_access(address, bytes_, &access, 1);
  return mapping;
}

void VirtualMemory::join() {
  const OutsideCapture scope(gpu_);
  cuda().join_multicast(handle_, gpu_.ordinal);
}

void VirtualMemory::bind(Pointer copy) {
  const OutsideCapture scope(gpu_);
  cuda().bind_multicast(handle_, 0, copy->handle_, 0, bytes_, 0);
  bound_ = std::move(copy);
}

}  // namespace tilewire::driver
