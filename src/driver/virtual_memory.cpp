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

std::pair<VirtualMemory::Pointer, std::byte*> VirtualMemory::mapped_at(Gpu& gpu,
                                                                       std::byte* address) {
  const OutsideCapture scope(gpu);
  MemoryHandle handle = 0;
  if (cuda().retain_memory.attempt(&handle, address) != kSuccess) return {};
  const Pointer memory(new VirtualMemory(gpu, 0, handle));
  void* start = nullptr;
  cuda().mapping_at(&start, &memory->bytes_, address);
  return {memory, static_cast<std::byte*>(start)};
}

VirtualMemory::~VirtualMemory() {
  gpu_.release(
      [handle = handle_, bound = bound_, permit = permit_, bytes = bytes_, device = gpu_.ordinal] {
        if (bound) cuda().unbind_multicast.attempt(handle, device, 0, bytes);
        cuda().release_memory(handle);
      });
}

MemoryProperties VirtualMemory::properties() const {
  const OutsideCapture scope(gpu_);
  MemoryProperties found;
  cuda().memory_properties(&found, handle_);
  return found;
}

bool VirtualMemory::is_on_its_gpu() const {
  const MemoryLocation location = properties().location;
  return location.type == MemoryLocation{}.type && location.device == gpu_.ordinal;
}

bool VirtualMemory::can_export(HandleType type) const {
  return (static_cast<int>(properties().shared_by) & static_cast<int>(type)) != 0;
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

std::shared_ptr<std::byte> VirtualMemory::map_in_a_row(const std::vector<Pointer>& pieces,
                                                       std::size_t alignment) {
  Gpu& gpu = pieces.front()->gpu_;
  const OutsideCapture scope(gpu);
  std::size_t bytes = 0;
  for (const Pointer& piece : pieces) bytes += piece->bytes_;
  void* reserved = nullptr;
  cuda().reserve_addresses(&reserved, bytes, alignment, nullptr, 0);

  // It grows piece by piece, so that a failure undoes just what was done.
  const auto mapped = std::make_shared<std::vector<Pointer>>();
  const auto unmap = [&gpu, mapped, bytes](std::byte* start) {
    gpu.release([start, bytes, held = std::move(*mapped)] {
      std::byte* next = start;
      for (const Pointer& piece : held) {
        cuda().unmap_memory(next, piece->bytes_);
        next += piece->bytes_;
      }
      cuda().free_addresses(start, bytes);
    });
  };
  std::shared_ptr<std::byte> mapping(static_cast<std::byte*>(reserved), unmap);
  const MemoryAccess access{{.device = gpu.ordinal}, kReadAndWrite};
  std::byte* next = mapping.get();
  for (const Pointer& piece : pieces) {
    cuda().map_memory(next, piece->bytes_, 0, piece->handle_, 0);
    mapped->push_back(piece);
    cuda().set_access(next, piece->bytes_, &access, 1);
    next += piece->bytes_;
  }
  return mapping;
}

void VirtualMemory::join(std::shared_ptr<void> permit) {
  permit_ = std::move(permit);
  const OutsideCapture scope(gpu_);
  cuda().join_multicast(handle_, gpu_.ordinal);
}

void VirtualMemory::bind(Pointer copy) {
  const OutsideCapture scope(gpu_);
  cuda().bind_multicast(handle_, 0, copy->handle_, 0, bytes_, 0);
  bound_ = std::move(copy);
}

}  // namespace tilewire::driver
