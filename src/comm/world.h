#pragma once

#include <array>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cpu/world.h"
#include "ir/argument.h"
#include "support/array_view.h"

namespace tilewire::comm {

inline constexpr int kMaxPes = 64;

/// One PE's part of a symmetric allocation.
struct Copy {
  std::shared_ptr<std::byte> memory;
  std::vector<std::int64_t> peer_offsets;
  ir::Symmetric symmetric;
};

/// Memory of one size on every PE. All of it lives while any PE holds it, since peers write to it.
struct Allocation : std::enable_shared_from_this<Allocation> {
  std::size_t bytes = 0;
  std::vector<Copy> copies;
};

/// The PEs of one process, each a thread, with their host collectives and their symmetric heap.
/// A subclass is a transport: it says where memory lies and what orders work on it.
///
/// A member that takes `pe` is called by that PE. A collective one is called by every PE, in the
/// same order. In a world that has failed, each throws that failure on the PE that caused it, and a
/// `peer_failed` error on the others.
class World {
 public:
  World(int n_pes, double timeout_seconds);
  virtual ~World() = default;

  [[nodiscard]] int n_pes() const { return threads_.n_pes(); }
  [[nodiscard]] double timeout_seconds() const { return threads_.timeout_seconds(); }
  [[nodiscard]] virtual Device device(int pe) const = 0;

  /// Collective. `call` is what the user asked for, and must be the same text on every PE. `fill`
  /// is given this PE's copy, and on return every PE's has been filled.
  std::shared_ptr<const Allocation> allocate(int pe, const std::string& call, std::size_t bytes,
                                             const std::function<void(std::byte*)>& fill);

  /// The allocation whose copy on `pe` holds `address`; null if there is none.
  [[nodiscard]] const Allocation* find(int pe, const void* address) const;

  /// Collective: all that any PE launched before it is complete before what any launches after it.
  virtual void barrier(int pe);

  /// Waits for what `pe` has launched, and throws what that reported.
  virtual void synchronize(int pe) { throw_if_failed(pe); }

  /// Copies between a view of this PE's memory and packed host memory, after the PE's launches.
  /// These two work in a closed world too.
  virtual void read(int pe, const ArrayView& from, std::byte* to) = 0;
  virtual void write(int pe, const ArrayView& to, const std::byte* from) = 0;
  virtual void zero(int pe, std::byte* address, std::size_t bytes) = 0;

  /// Makes the calling thread PE `pe`, until it calls `leave`, which waits for its launches.
  virtual void enter(int pe);
  virtual void leave(int pe) noexcept;

  /// Ends every wait in the world. Only the first failure counts. `pe` is -1 for an outside cause.
  virtual void fail(int pe, std::exception_ptr error) noexcept { threads_.fail(pe, error); }
  [[nodiscard]] std::optional<cpu::World::Failure> failure() const { return threads_.failure(); }
  virtual void throw_if_failed(int pe);

  /// Makes what a kernel has reported, if anything, the world's failure.
  virtual void collect_kernel_failure() {}

  /// Whether the PE that failed has yet to hear of it, as when its last kernel was the cause.
  [[nodiscard]] virtual bool has_unreported_failure() const { return false; }

  /// Gives back all but the allocations that are still held. Every PE must have left.
  virtual void close();
  [[nodiscard]] bool closed() const { return closed_; }

  [[nodiscard]] cpu::World& threads() { return threads_; }

 protected:
  /// Aligned to 256 bytes, with any content.
  virtual std::shared_ptr<std::byte> allocate_memory(int pe, std::size_t bytes) = 0;

  /// Called while every PE is idle inside a collective, when memory may safely be given back.
  virtual void free_dropped_memory() {}

  /// Returns once every PE has called it.
  virtual void meet(int pe, const std::string& call) { threads_.barrier(pe, call); }

  /// Meets the others, and throws on every PE unless all made the same call.
  void agree(int pe, const std::string& call);

  /// The epoch words are not zeroed.
  std::shared_ptr<Allocation> make_allocation(std::size_t bytes);

 private:
  struct Member {
    // A PE can be one meeting ahead of another that still reads its last call.
    std::array<std::string, 2> calls;
    unsigned agreements = 0;
    std::map<const std::byte*, const Allocation*> by_address;
  };

  void reclaim();

  cpu::World threads_;
  std::vector<Member> members_;
  bool closed_ = false;
  // These change only while every other PE waits inside `allocate`.
  std::vector<std::shared_ptr<const Allocation>> allocations_;
  std::exception_ptr allocation_error_;
};

/// A PE of a world.
struct Pe {
  World* world = nullptr;
  int index = 0;
};

/// The PE that the calling thread is; its world is null if it is none.
Pe current_pe();

/// Calls `copy(address, bytes)` for each unbroken run of a view's elements, in row-major order.
void for_each_run(const ArrayView& view, const std::function<void(std::byte*, std::size_t)>& copy);

/// PEs that run kernels on the CPU.
std::shared_ptr<World> make_host_world(int n_pes, double timeout_seconds);

}  // namespace tilewire::comm
