#pragma once

#include <memory>

#include "comm/world.h"
#include "driver/gpu.h"
#include "tilewire/device/abi.h"

namespace tilewire::comm {

/// Where one PE's symmetric memory comes from, when `cuMemAlloc` will not do. The members are those
/// of `World` with like names.
class GpuAllocator {
 public:
  virtual ~GpuAllocator() = default;

  virtual void make_room(const Team& /*team*/, const std::string& /*call*/, std::size_t /*bytes*/) {
  }
  virtual World::Offer allocate(std::size_t bytes) = 0;
  virtual std::vector<std::shared_ptr<std::byte>> map(const Team& team, const World::Offer& mine,
                                                      const std::vector<std::string>& handles) = 0;
  virtual std::vector<std::shared_ptr<std::byte>> map_buffers(const Team& team,
                                                              const std::string& call,
                                                              Extent mine) = 0;
  virtual void complete(const Team& /*team*/, const std::string& /*call*/,
                        Allocation& /*allocation*/) {}
  [[nodiscard]] virtual std::size_t segment_bytes() const { return 0; }
  [[nodiscard]] virtual std::string memory_domain() const { return "every PE"; }
  [[nodiscard]] virtual const device::Network* network() const { return nullptr; }
  /// For users: how peers reach it.
  [[nodiscard]] virtual std::string transport() const = 0;
};

/// Collective: a heap in the driver's virtual memory, which peers map through handles of one type.
/// With `multicast`, allocations get a multicast address while the driver has one to give. If any
/// PE cannot map another's memory this way, it throws on all.
std::unique_ptr<GpuAllocator> make_vmm_allocator(const Team& everyone, driver::Gpu& gpu,
                                                 driver::HandleType shared_by, bool multicast);

}  // namespace tilewire::comm
