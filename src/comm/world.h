#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "comm/fork_detector.h"
#include "comm/heap/symmetric_heap.h"
#include "comm/host_collectives.h"
#include "comm/team_factory.h"
#include "support/array_view.h"
#include "sync/rendezvous.h"

namespace tilewire::comm {

/// The PEs of a program, from their start to their end. It gives each of this process a symmetric
/// heap and teams. The rendezvous says how their hosts talk. A subclass is a back end: it says
/// where memory lies and what orders work on it.
///
/// A member that takes a `pe` or a `Team` is called for that PE, by one thread at a time. A
/// collective one is called by every member of the team, in the same order. In a world that has
/// failed, each throws that failure on the PE that caused it, and a `peer_failed` error on the
/// others.
class World : public std::enable_shared_from_this<World>, SymmetricHeap::Backend {
 public:
  explicit World(std::unique_ptr<sync::Rendezvous> rendezvous);
  virtual ~World() = default;

  /// How many worlds this process has made before.
  [[nodiscard]] std::int64_t serial() const { return serial_; }
  [[nodiscard]] sync::Rendezvous& rendezvous() const { return *rendezvous_; }
  [[nodiscard]] int n_pes() const { return rendezvous_->n_pes(); }
  [[nodiscard]] double timeout_seconds() const { return rendezvous_->timeout_seconds(); }
  [[nodiscard]] virtual Device device(int pe) const = 0;

  /// Collective: makes the calling thread PE `pe`, and gives it the team of all PEs. Even if this
  /// throws, the thread must call `leave`, which waits for its launches.
  std::shared_ptr<const Team> enter(int pe);
  /// As `enter`, but the calling thread stays what it was, and any thread may call `leave`.
  virtual std::shared_ptr<const Team> enter_detached(int pe) { return admit(pe); }
  virtual void leave(int pe) noexcept;
  /// Gives back all but the allocations that are still held. This process's PEs must have left.
  virtual void close();
  /// To the child of a fork, its parent's worlds are closed.
  [[nodiscard]] bool closed() const { return closed_ || process_.is_inherited(); }

  /// Keeps other threads out of the PE. It is empty in a closed world, where a fork may have left
  /// the mutex locked.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> lock(int pe) {
    return closed() ? std::unique_lock<std::recursive_mutex>() : std::unique_lock(local_[pe].mutex);
  }

  // For a PE that has entered.
  [[nodiscard]] const Team& whole_team(int pe) const { return *local_[pe].whole_team; }
  [[nodiscard]] SymmetricHeap& heap(int pe) const { return *local_[pe].heap; }
  [[nodiscard]] TeamFactory& teams(int pe) const { return *local_[pe].teams; }

  /// Where the peers' copies of `extent` are. Null unless all of it is symmetric memory of `pe`.
  [[nodiscard]] virtual const ir::Symmetric* find_symmetric(int pe, Extent extent) const {
    const Allocation* allocation = heap(pe).find(extent);
    return allocation != nullptr ? &allocation->symmetric : nullptr;
  }
  /// For users: the calls that make such memory.
  [[nodiscard]] virtual const char* allocators() const {
    return "world.empty, world.zeros, world.array or world.register";
  }

  /// Colours for `TeamFactory::split`: of the PEs that map each other's memory, and of those that
  /// one `multimem` instruction reaches.
  [[nodiscard]] std::string memory_domain(int pe) const {
    return heap(pe).allocator().memory_domain();
  }
  [[nodiscard]] virtual std::string multicast_domain(int pe) const { return std::to_string(pe); }
  /// For users: how `pe` reaches its peers' memory.
  [[nodiscard]] virtual std::string transport(int pe) const {
    return heap(pe).allocator().transport();
  }

  /// Collective: all that any member launched before it is complete before what any launches after.
  virtual void barrier(const Team& team);
  void synchronize(int pe) override { throw_if_failed(pe); }

  /// Copies between a view of this PE's memory and packed host memory, after the PE's launches.
  /// These two work in a closed world too.
  virtual void read(int pe, const ArrayView& from, std::byte* to) = 0;
  virtual void write(int pe, const ArrayView& to, const std::byte* from) = 0;
  void zero(int pe, std::byte* address, std::size_t bytes) override = 0;

  /// Ends every wait in the world. Only the first failure counts. `pe` is -1 for an outside cause.
  virtual void fail(int pe, std::exception_ptr error) noexcept { rendezvous_->fail(pe, error); }
  [[nodiscard]] std::optional<sync::Failure> failure() const { return rendezvous_->failure(); }
  void throw_if_failed(int pe) override;
  /// Makes what a kernel has reported, if anything, the world's failure.
  virtual void collect_kernel_failure() {}
  /// Whether the PE that failed has yet to learn of it, as when its last kernel was the cause.
  [[nodiscard]] virtual bool has_unreported_failure() const { return false; }

 protected:
  /// As `enter`, but no thread becomes the PE.
  std::shared_ptr<const Team> admit(int pe);
  /// Collective, as a PE enters: readies its thread, and gives the source of its memory.
  virtual std::unique_ptr<Allocator> attach(const Team& everyone) = 0;
  /// As `TeamFactory::ScratchBytes`.
  [[nodiscard]] virtual std::size_t scratch_bytes(const Team& /*team*/) const { return 0; }
  /// Every host collective passes here.
  virtual std::vector<std::string> all_gather(const Team& team, const std::string& what,
                                              std::string bytes);

 private:
  /// What a PE of this process has.
  struct LocalPe {
    std::recursive_mutex mutex;  // a signal handler may call again
    std::unique_ptr<SymmetricHeap> heap;
    std::unique_ptr<TeamFactory> teams;
    std::shared_ptr<const Team> whole_team;
    /// From `enter` to `leave`. So the child of a fork never destroys a world, whose threads it
    /// lacks and whose locks may be held for ever.
    std::shared_ptr<World> world;
  };

  const std::int64_t serial_;
  const std::unique_ptr<sync::Rendezvous> rendezvous_;
  const HostCollectives collectives_;
  SymmetricHeap::Shared shared_by_heaps_;
  std::vector<LocalPe> local_;  // by PE
  const ForkDetector process_;
  std::atomic<bool> closed_ = false;
};

/// A PE of a world.
struct Pe {
  World* world = nullptr;
  int index = 0;

  bool operator==(const Pe&) const = default;
  /// Zero outside a world.
  [[nodiscard]] int world_size() const { return world ? world->n_pes() : 0; }
  [[nodiscard]] SymmetricHeap& heap() const { return world->heap(index); }
};

/// The PE that the calling thread is; its world is null if it is none.
Pe current_pe();

}  // namespace tilewire::comm
