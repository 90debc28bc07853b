#pragma once

#include <memory>
#include <string>
#include <vector>

#include "comm/heap/allocation.h"
#include "support/descriptor.h"
#include "support/extent.h"

namespace tilewire::comm {

/// One PE's memory, and the IPC handle by which its peers map it.
struct ExportedMemory {
  std::shared_ptr<std::byte> memory;
  std::string handle;     // empty if the peers are in this process, and reach it where it lies
  Descriptor descriptor;  // a handle that cannot travel as bytes; closed once all have mapped
};

/// Where a PE reaches each member's copy, in the team's order. Its own entry is ignored.
using Copies = std::vector<std::shared_ptr<std::byte>>;

/// Where one PE's symmetric memory comes from, and how it maps its peers'. The defaults serve PEs
/// that share an address space.
class Allocator {
 public:
  virtual ~Allocator() = default;

  // The steps of an allocation, in their order.

  /// Collective: for memory that only grows on all members at once.
  virtual void reserve(const Team& /*team*/, const std::string& /*call*/, std::size_t /*bytes*/) {}
  /// Aligned to 256 bytes, with any content.
  virtual ExportedMemory allocate(std::size_t bytes) = 0;
  /// Collective. Called only if `allocate` gives a handle.
  virtual Copies map(const Team& team, const ExportedMemory& mine,
                     const std::vector<std::string>& handles, std::size_t bytes);
  /// Collective, once every member has mapped every copy.
  virtual void complete(const Team& /*team*/, const std::string& /*call*/,
                        Allocation& /*allocation*/) {}

  // For buffers that the program has made: the first where all members are in this process, and
  // otherwise the second. Both are collective, and throw on all if a buffer cannot be reached.

  virtual void admit_local_buffer(const Team& /*team*/, const std::string& /*call*/,
                                  Extent /*mine*/) {}
  virtual Copies map_remote_buffers(const Team& team, const std::string& call, Extent mine);

  /// Where memory comes in large or scarce pieces, small allocations share pieces of this size.
  [[nodiscard]] virtual std::size_t segment_bytes() const { return 0; }
  /// Called while every PE of the world is idle, when memory may safely be given back.
  virtual void free_dropped() {}

  /// The same on the PEs that map each other's memory.
  [[nodiscard]] virtual std::string memory_domain() const { return "this process"; }
  /// For users: how peers reach the memory.
  [[nodiscard]] virtual std::string transport() const { return "one address space"; }
};

/// Private host memory, for PEs that are threads.
class HostAllocator : public Allocator {
 public:
  ExportedMemory allocate(std::size_t bytes) override;
};

}  // namespace tilewire::comm
