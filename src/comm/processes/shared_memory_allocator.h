#pragma once

#include "comm/heap/allocator.h"
#include "comm/processes/process_rendezvous.h"

namespace tilewire::comm {

/// Host memory for a PE that is a process. Neighbours map each other's copies. A PE elsewhere is
/// told a copy's address.
class SharedMemoryAllocator final : public Allocator {
 public:
  explicit SharedMemoryAllocator(ProcessRendezvous& processes) : processes_(processes) {}

  ExportedMemory allocate(std::size_t bytes) override;
  Copies map(const Team& team, const ExportedMemory& mine, const std::vector<std::string>& handles,
             std::size_t bytes) override;
  [[nodiscard]] std::size_t segment_bytes() const override;
  [[nodiscard]] std::string memory_domain() const override;
  [[nodiscard]] std::string transport() const override { return processes_.describe_transport(); }

 private:
  ProcessRendezvous& processes_;
};

}  // namespace tilewire::comm
