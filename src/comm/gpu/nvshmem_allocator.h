#pragma once

#include "comm/gpu/gpu_allocator.h"

namespace tilewire::comm {

/// Memory in NVSHMEM's heap, whose copies are named by addresses with a `device::network_tag`.
///
/// That heap grows only when every PE asks. So Tilewire takes it in arenas, which last as long as
/// the process, and each PE lends their parts by itself. The whole world adds an arena when it
/// needs one. Smaller teams cannot, and have the first.
class NvshmemAllocator final : public GpuAllocator {
 public:
  /// Collective. If NVSHMEM cannot serve, it throws on all. Without `maps_peers`, neighbours count
  /// as unmapped too. It is ready for what is put on `stream` later.
  NvshmemAllocator(const Team& everyone, driver::Gpu& gpu, driver::Stream stream, bool maps_peers,
                   std::size_t team_bytes);

  void reserve(const Team& team, const std::string& call, std::size_t bytes) override;
  ExportedMemory allocate(std::size_t bytes) override;
  Copies map(const Team& team, const ExportedMemory& mine, const std::vector<std::string>& handles,
             std::size_t bytes) override;
  Copies map_remote_buffers(const Team& team, const std::string& call, Extent mine) override;

  [[nodiscard]] std::string memory_domain() const override;
  [[nodiscard]] const device::Network* network() const override { return &network_; }
  [[nodiscard]] std::string transport() const override { return "NVSHMEM"; }

 private:
  std::vector<int> numbers_;     // NVSHMEM's, by PE
  std::vector<bool> is_mapped_;  // by PE
  device::Network network_{};
  std::shared_ptr<std::byte> reserved_;  // from `reserve` to `allocate`
};

}  // namespace tilewire::comm
