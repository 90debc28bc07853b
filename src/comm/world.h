#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "comm/descriptor.h"
#include "comm/fork_detector.h"
#include "comm/heap/allocation_table.h"
#include "comm/heap/extent.h"
#include "comm/heap/registered_buffers.h"
#include "comm/heap/segments.h"
#include "comm/rendezvous.h"
#include "comm/team.h"
#include "support/array_view.h"

namespace tilewire::comm {

/// Memory that a program already has, and wants to make symmetric.
struct Buffer {
  Extent extent;
  std::shared_ptr<const void> owner;
};

/// The PEs of a program, with their teams, host collectives and symmetric heap. The `Rendezvous`
/// says how they talk. A subclass says where memory lies and what orders work on it.
///
/// A member that takes a `pe` or a `Team` is called by that PE. A collective one is called by every
/// member of the team, in the same order; its `call` is what the user asked for, and must be the
/// same text on each. In a world that has failed, each throws that failure on the PE that caused
/// it, and a `peer_failed` error on the others.
class World : public std::enable_shared_from_this<World> {
 public:
  /// One PE's memory, and the bytes by which its peers map it.
  struct Offer {
    std::shared_ptr<std::byte> memory;
    std::string handle;
    Descriptor descriptor;  // a handle that cannot travel as bytes; closed once all have mapped
  };

  explicit World(std::unique_ptr<Rendezvous> rendezvous);
  virtual ~World() = default;

  /// How many worlds this process has made before.
  [[nodiscard]] std::int64_t serial() const { return serial_; }
  [[nodiscard]] int n_pes() const { return threads().n_pes(); }
  [[nodiscard]] double timeout_seconds() const { return threads().timeout_seconds(); }
  [[nodiscard]] virtual Device device(int pe) const = 0;

  /// Collective: makes the calling thread PE `pe`, and gives it the team of all PEs. Even if this
  /// throws, the thread must call `leave`, which waits for its launches.
  virtual std::shared_ptr<const Team> enter(int pe);
  virtual void leave(int pe) noexcept;
  [[nodiscard]] const Team& whole_team(int pe) const { return *residents_[pe].whole_team; }

  /// Runs `step`, meets the team, and returns what each member's step gave. If the members are at
  /// different calls, or the step of one throws an `Error`, it throws on all, and the world lives.
  std::vector<std::string> together(const Team& team, const std::string& call,
                                    const std::function<std::string()>& step = {});

  /// Collective: members that give the same `colour` form a team, and must be evenly spaced. One
  /// that gives an empty colour gets null.
  std::shared_ptr<const Team> split(const Team& parent, const std::string& call,
                                    const std::string& colour);

  /// Colours for `split`: of the PEs that map each other's memory, and of those that one
  /// `multimem` instruction reaches.
  [[nodiscard]] virtual std::string memory_domain(int /*pe*/) const { return "this process"; }
  [[nodiscard]] virtual std::string multicast_domain(int pe) const { return std::to_string(pe); }

  /// For users: how `pe` reaches its peers' memory.
  [[nodiscard]] virtual std::string transport(int /*pe*/) const { return "one address space"; }

  /// Collective. `fill` is given this PE's copy, and on return every member's has been filled.
  std::shared_ptr<const Allocation> allocate(const Team& team, const std::string& call,
                                             std::size_t bytes,
                                             const std::function<void(std::byte*)>& fill);

  /// Collective: makes the members' buffers symmetric until the world closes. `describe` gives this
  /// PE's, and what it throws is thrown on all.
  std::shared_ptr<const Allocation> adopt(const Team& team, const std::string& call,
                                          const std::function<Buffer()>& describe);

  /// The allocation whose copy on `pe` holds all of `extent`; null if there is none.
  [[nodiscard]] const Allocation* find(int pe, Extent extent) const {
    return residents_[pe].allocations.find(extent);
  }

  /// Keeps an allocation until the world closes, as when a graph holds its address.
  void keep(int pe, const Allocation& allocation) { residents_[pe].allocations.keep(allocation); }

  /// Collective: all that any member launched before it is complete before what any launches after.
  virtual void barrier(const Team& team);

  /// Waits for what `pe` has launched, and throws what that reported.
  virtual void synchronize(int pe) { throw_if_failed(pe); }

  /// Copies between a view of this PE's memory and packed host memory, after the PE's launches.
  /// These two work in a closed world too.
  virtual void read(int pe, const ArrayView& from, std::byte* to) = 0;
  virtual void write(int pe, const ArrayView& to, const std::byte* from) = 0;
  virtual void zero(int pe, std::byte* address, std::size_t bytes) = 0;

  /// Ends every wait in the world. Only the first failure counts. `pe` is -1 for an outside cause.
  virtual void fail(int pe, std::exception_ptr error) noexcept { rendezvous_->fail(pe, error); }
  [[nodiscard]] std::optional<cpu::World::Failure> failure() const {
    return rendezvous_->failure();
  }
  virtual void throw_if_failed(int pe);

  /// Makes what a kernel has reported, if anything, the world's failure.
  virtual void collect_kernel_failure() {}

  /// Whether the PE that failed has yet to hear of it, as when its last kernel was the cause.
  [[nodiscard]] virtual bool has_unreported_failure() const { return false; }

  /// Gives back all but the allocations that are still held. This process's PEs must have left.
  virtual void close();
  /// To the child of a fork, its parent's worlds are closed.
  [[nodiscard]] bool closed() const { return closed_ || process_.is_inherited(); }

  [[nodiscard]] Rendezvous& rendezvous() const { return *rendezvous_; }
  [[nodiscard]] cpu::World& threads() const { return rendezvous_->threads(); }

 protected:
  /// Collective, before each member's `allocate_memory`: for a heap that only grows on all at once.
  virtual void make_room(const Team& /*team*/, const std::string& /*call*/, std::size_t /*bytes*/) {
  }

  /// Aligned to 256 bytes, with any content.
  virtual Offer allocate_memory(int pe, std::size_t bytes) = 0;

  /// Collective: where this PE reaches the buffer that the program has made on each member, in the
  /// team's order, or nothing if they are all in reach where they lie. Throws on all, with the
  /// reason, if one cannot be reached.
  virtual std::vector<std::shared_ptr<std::byte>> map_buffers(const Team& team,
                                                              const std::string& call, Extent mine);

  /// Collective, once every member has made its offer: where this PE reaches each member's memory,
  /// in the team's order. Its own entry is ignored. The default serves PEs of this process.
  virtual std::vector<std::shared_ptr<std::byte>> map_memory(
      const Team& team, const Offer& mine, const std::vector<std::string>& handles,
      std::size_t bytes);

  /// Collective: a last step, once every member has mapped every copy.
  virtual void complete_allocation(const Team& /*team*/, const std::string& /*call*/,
                                   Allocation& /*allocation*/) {}

  /// Where memory comes in large or scarce pieces, small allocations share pieces of this size.
  [[nodiscard]] virtual std::size_t segment_bytes(int /*pe*/) const { return 0; }

  /// Called for the allocations, by id, that some member has dropped.
  virtual void note_drops(int /*pe*/, std::span<const std::int64_t> /*ids*/) {}

  /// Called while every PE of the world is idle, when memory may safely be given back.
  virtual void free_dropped_memory(int /*pe*/) {}

  /// How much zeroed symmetric memory the tile collectives of a team need.
  [[nodiscard]] virtual std::size_t scratch_bytes(const Team& /*team*/) const { return 0; }

  /// Every meeting of PEs on the host passes here.
  virtual std::vector<std::string> meet(const Team& team, const std::string& what,
                                        std::string bytes);

 private:
  using Fill = std::function<void(std::byte*)>;

  /// What a PE of this process has.
  struct Resident {
    std::shared_ptr<const Team> whole_team;
    std::int32_t splits = 0;
    std::int64_t offers = 0;
    /// They are reset first, since any thread may free a part once `allocations` has let go.
    std::map<Members, Segments> segments;
    AllocationTable allocations;
    std::vector<std::shared_ptr<const void>> claims;  // on its registered buffers
    /// From `enter` to `leave`. So the child of a fork never destroys a world, whose threads it
    /// lacks and whose locks may be held for ever.
    std::shared_ptr<World> world;
    std::shared_ptr<std::byte> offered;  // guarded by `offers_mutex_`
  };

  /// Collective, among `members`.
  std::shared_ptr<const Team> make_team(int pe, const Members& members, std::int32_t id,
                                        const std::string& call);
  std::shared_ptr<Allocation> allocate_whole(const Team& team, const std::string& call,
                                             std::size_t bytes, const Fill& fill);
  std::shared_ptr<Allocation> allocate_part(const Team& team, const std::string& call,
                                            std::size_t bytes, const Fill& fill);
  [[nodiscard]] std::string propose_allocation_id(int pe);
  void reclaim(const Team& team, const std::string& call);
  [[nodiscard]] std::string earlier_registration(const Team& team, Extent extent) const;

  /// Collective: an allocation of what each member's `make_offer` gives. With `copies`, the peers'
  /// are there, and nothing is mapped.
  std::shared_ptr<Allocation> share(const Team& team, const std::string& call, std::size_t bytes,
                                    const std::function<Offer()>& make_offer,
                                    std::vector<std::shared_ptr<std::byte>> copies = {});
  void set_offered(int pe, std::shared_ptr<std::byte> memory);

  const std::int64_t serial_;
  std::unique_ptr<Rendezvous> rendezvous_;
  std::vector<Resident> residents_;  // by PE
  std::mutex offers_mutex_;
  std::shared_ptr<RegisteredBuffers> registered_ = std::make_shared<RegisteredBuffers>();
  const ForkDetector process_;
  std::atomic<bool> closed_ = false;
};

/// A PE of a world.
struct Pe {
  World* world = nullptr;
  int index = 0;

  /// Zero outside a world.
  [[nodiscard]] int world_size() const { return world ? world->n_pes() : 0; }
};

/// The PE that the calling thread is; its world is null if it is none.
Pe current_pe();

/// PEs that are threads of this process, and run kernels on the CPU.
std::shared_ptr<World> make_host_world(int n_pes, double timeout_seconds);

}  // namespace tilewire::comm
