#pragma once

#include <memory>

#include "comm/heap/allocator.h"
#include "driver/gpu.h"
#include "tilewire/device/abi.h"

namespace tilewire::comm {

/// Memory from `cuMemAlloc`, which serves the PEs of one process that need no multicast.
class GpuAllocator : public Allocator {
 public:
  explicit GpuAllocator(driver::Gpu& gpu) : gpu_(gpu) {}

  ExportedMemory allocate(std::size_t bytes) override;
  void admit_local_buffer(const Team& team, const std::string& call, Extent mine) final;
  void free_dropped() final { gpu_.free_pending(); }

  /// Null unless the PEs talk through NVSHMEM.
  [[nodiscard]] virtual const device::Network* network() const { return nullptr; }

 protected:
  [[nodiscard]] driver::Gpu& gpu() const { return gpu_; }

 private:
  driver::Gpu& gpu_;
};

/// Collective: the driver's virtual memory (VMM), which peers map through handles of one type.
/// With `multicast`, allocations get a multicast address while the driver has one to give. If any
/// PE cannot map another's memory this way, it throws on all.
std::unique_ptr<GpuAllocator> make_vmm_allocator(const Team& everyone, driver::Gpu& gpu,
                                                 driver::HandleType shared_by, bool multicast);

}  // namespace tilewire::comm
