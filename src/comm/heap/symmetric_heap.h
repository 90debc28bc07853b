#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "comm/heap/allocation_table.h"
#include "comm/heap/allocator.h"
#include "comm/heap/local_copies.h"
#include "comm/heap/registered_buffers.h"
#include "comm/heap/segments.h"

namespace tilewire::comm {

/// Memory that a program already has, and wants to make symmetric.
struct Buffer {
  Extent extent;
  std::shared_ptr<const void> owner;
};

/// One PE's side of the symmetric heap: how the members of a team come by each other's memory, and
/// give it back. For one thread at a time. `call` is as in `HostCollectives::run`.
class SymmetricHeap {
 public:
  /// What runs the PEs' kernels.
  class Backend {
   public:
    /// Waits for what `pe` has launched, and throws what that reported.
    virtual void synchronize(int pe) = 0;
    virtual void zero(int pe, std::byte* address, std::size_t bytes) = 0;
    virtual void throw_if_failed(int pe) = 0;
    /// Called for the allocations, by id, that some member has dropped.
    virtual void note_drops(int /*pe*/, std::span<const std::int64_t> /*ids*/) {}

   protected:
    ~Backend() = default;
  };

  /// What the heaps of one world share within a process.
  struct Shared {
    LocalCopies copies;
    std::shared_ptr<RegisteredBuffers> registered = std::make_shared<RegisteredBuffers>();
  };

  using Fill = std::function<void(std::byte*)>;

  SymmetricHeap(std::unique_ptr<Allocator> allocator, Backend& backend, Shared& shared)
      : allocator_(std::move(allocator)), backend_(backend), shared_(shared) {}

  [[nodiscard]] const Allocator& allocator() const { return *allocator_; }

  /// Collective. `fill` is given this PE's copy, and on return every member's has been filled.
  std::shared_ptr<const Allocation> allocate(const Team& team, const std::string& call,
                                             std::size_t bytes, const Fill& fill);
  std::shared_ptr<const Allocation> allocate_zeroed(const Team& team, const std::string& call,
                                                    std::size_t bytes);

  /// Collective: makes the members' buffers symmetric until `clear`. `describe` gives this PE's,
  /// and what it throws is thrown on all.
  std::shared_ptr<const Allocation> register_buffer(const Team& team, const std::string& call,
                                                    const std::function<Buffer()>& describe);

  /// Collective: waits for this PE's launches, and forgets the allocations that all their members
  /// have dropped.
  void reclaim(const Team& team, const std::string& call);

  /// The allocation whose copy on this PE holds all of `extent`; null if there is none.
  [[nodiscard]] const Allocation* find(Extent extent) const { return allocations_.find(extent); }

  /// Keeps an allocation until `clear`, as when a graph holds its address.
  void keep(const Allocation& allocation) { allocations_.keep(allocation); }

  /// Gives back all but the allocations that the program still holds.
  void clear();

 private:
  std::shared_ptr<Allocation> allocate_whole(const Team& team, const std::string& call,
                                             std::size_t bytes, const Fill& fill);
  std::shared_ptr<Allocation> allocate_part(const Team& team, const std::string& call,
                                            std::size_t bytes, const Fill& fill);
  /// Collective: an allocation of what each member's `export_mine` gives. With `copies`, the peers'
  /// are there, and nothing is mapped.
  std::shared_ptr<Allocation> share(const Team& team, const std::string& call, std::size_t bytes,
                                    const std::function<ExportedMemory()>& export_mine,
                                    Copies copies = {});
  Copies local_copies(const Team& team);
  [[nodiscard]] std::string propose_allocation_id(const Team& team);
  [[nodiscard]] std::string earlier_registration(const Team& team, Extent extent) const;

  const std::unique_ptr<Allocator> allocator_;
  Backend& backend_;
  Shared& shared_;

  std::int64_t proposals_ = 0;
  std::map<Members, Segments> segments_;
  AllocationTable allocations_;
  std::vector<std::shared_ptr<const void>> claims_;  // on its registered buffers
};

}  // namespace tilewire::comm
