#pragma once

#include <memory>
#include <utility>
#include <vector>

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
  /// The memory that anyone in this process has mapped at `address`, and where that mapping starts.
  /// Null if the address is of another kind, as one from `cuMemAlloc` is.
  static std::pair<Pointer, std::byte*> mapped_at(Gpu& gpu, std::byte* address);

  ~VirtualMemory();
  VirtualMemory(const VirtualMemory&) = delete;
  VirtualMemory& operator=(const VirtualMemory&) = delete;

  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  /// False for the memory of the host or of another GPU.
  [[nodiscard]] bool is_on_its_gpu() const;

  /// Whoever created it has decided this.
  [[nodiscard]] bool can_export(HandleType type) const;
  /// The caller must close it.
  [[nodiscard]] int export_descriptor() const;
  [[nodiscard]] FabricHandle export_fabric_handle() const;

  /// An address at which this GPU reaches it. That of a multicast object must be aligned to its
  /// granularity; zero stands for that of memory.
  std::shared_ptr<std::byte> map(std::size_t alignment = 0) {
    return map_in_a_row({shared_from_this()}, alignment);
  }
  /// Likewise for one or more pieces of one GPU, each straight after the last.
  static std::shared_ptr<std::byte> map_in_a_row(const std::vector<Pointer>& pieces,
                                                 std::size_t alignment = 0);

  /// For a multicast object. Every GPU must have joined before any binds its copy, or that blocks.
  /// `permit` is held until the driver has the object back.
  void join(std::shared_ptr<void> permit);
  void bind(Pointer copy);

 private:
  VirtualMemory(Gpu& gpu, std::size_t bytes, MemoryHandle handle)
      : gpu_(gpu), bytes_(bytes), handle_(handle) {}
  static Pointer import(Gpu& gpu, std::size_t bytes, void* exported, HandleType type);
  [[nodiscard]] MemoryProperties properties() const;

  Gpu& gpu_;
  std::size_t bytes_;
  MemoryHandle handle_;
  Pointer bound_;
  std::shared_ptr<void> permit_;
};

}  // namespace tilewire::driver
