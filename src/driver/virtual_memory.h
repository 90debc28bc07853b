#pragma once

#include <memory>

#include "driver/gpu.h"

namespace tilewire::driver {

/// Physical memory, or a multicast object, as one GPU holds it. Unlike what `cuMemAlloc` gives, it
/// can be handed to another process. It lives until the last holder and mapping anywhere are gone.
class VirtualMemory : public std::enable_shared_from_this<VirtualMemory> {
 public:
  using Pointer = std::shared_ptr<VirtualMemory>;

  /// What sizes must be a multiple of; with `multicast_gpus`, to be bound among that many.
  static std::size_t granularity(const Gpu& gpu, HandleType shared_by, int multicast_gpus = 0);

  static Pointer create(Gpu& gpu, std::size_t bytes, HandleType shared_by);
  static Pointer create_multicast(Gpu& gpu, std::size_t bytes, HandleType shared_by, int gpus);
  /// The descriptor stays the caller's.
  static Pointer import(Gpu& gpu, std::size_t bytes, int descriptor);
  static Pointer import(Gpu& gpu, std::size_t bytes, FabricHandle handle);

  ~VirtualMemory();
  VirtualMemory(const VirtualMemory&) = delete;
  VirtualMemory& operator=(const VirtualMemory&) = delete;

  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  /// The caller must close it.
  [[nodiscard]] int export_descriptor() const;
  [[nodiscard]] FabricHandle export_fabric_handle() const;

  /// An address at which this GPU reaches it.
  std::shared_ptr<std::byte> map();

  /// For a multicast object. Every GPU must have joined before any binds its copy, or that blocks.
  void join();
  void bind(Pointer copy);

 private:
  VirtualMemory(Gpu& gpu, std::size_t bytes, MemoryHandle handle)
      : gpu_(gpu), bytes_(bytes), handle_(handle) {}
  static Pointer import(Gpu& gpu, std::size_t bytes, void* exported, HandleType type);

  Gpu& gpu_;
  std::size_t bytes_;
  MemoryHandle handle_;
  Pointer bound_;
};

}  // namespace tilewire::driver
