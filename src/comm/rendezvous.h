#pragma once

#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "comm/descriptor.h"
#include "cpu/world.h"
#include "ir/argument.h"

namespace tilewire::comm {

inline constexpr int kMaxPes = 64;

/// All that PEs tell each other on the host: bytes, that they have ended, and that they have
/// failed. Barriers, agreement on a call and the exchange of memory handles are built on it.
///
/// Every member is thread-safe. One that takes `pe` is called for a PE of this process.
class Rendezvous {
 public:
  /// `timeout_seconds` bounds each wait.
  Rendezvous(int n_pes, double timeout_seconds) : threads_(n_pes, timeout_seconds) {}
  virtual ~Rendezvous() = default;

  /// Whether `pe`, which may be any, lives in this process.
  [[nodiscard]] virtual bool is_local(int pe) const = 0;
  /// Whether it lives on this machine.
  [[nodiscard]] virtual bool is_neighbour(int pe) const = 0;
  /// Whether all of a team's members do.
  [[nodiscard]] bool are_neighbours(const ir::Team& team) const {
    for (int rank = 0; rank < team.size; ++rank) {
      if (!is_neighbour(team.start + rank * team.stride)) return false;
    }
    return true;
  }

  /// Collective, where PEs are processes: a rank for this one that no other PE on its machine has,
  /// nor as far as can be told any other process of the job. Nothing where they are threads.
  virtual std::optional<int> agree_on_local_rank() { return std::nullopt; }

  /// Returns what each member of `team` gave, in the team's order, once all have made their
  /// matching call. Calls match in order for each team. `what` names the call in errors. On a
  /// timeout or a deadlock it marks the world dead and throws.
  virtual std::vector<std::string> all_gather(int pe, const ir::Team& team, std::string_view what,
                                              std::string bytes,
                                              const cpu::InterruptPoll& poll) = 0;

  /// Collective: a copy of each member's descriptor, in the team's order. There is none for `pe`
  /// itself, for a member that gave none, and for one on another machine.
  virtual std::vector<Descriptor> exchange_descriptors(int pe, const ir::Team& team,
                                                       const Descriptor& mine) = 0;

  /// What a long wait on the host must call now and then, and which throws to end it. Null where
  /// another thread watches for interrupts, and fails the world.
  [[nodiscard]] virtual const cpu::InterruptPoll* interrupt_poll() const { return nullptr; }

  /// Says that `pe` will make no more calls.
  virtual void finish(int pe) noexcept { threads_.finish(pe); }

  /// Marks the world dead. Only the first failure counts. `pe` is -1 for an outside cause.
  void fail(int pe, std::exception_ptr error) noexcept { threads_.fail(pe, error); }

  /// The first failure of any PE, wherever it lives.
  [[nodiscard]] std::optional<cpu::World::Failure> failure() const { return threads_.failure(); }

  /// Throws the first failure again if it was this PE's, and otherwise a `peer_failed` error.
  void throw_if_dead(int pe) const { threads_.throw_if_dead(pe); }

  /// Where this process's launches on the CPU wait.
  [[nodiscard]] cpu::World& threads() { return threads_; }

 private:
  cpu::World threads_;
};

/// For PEs that are all threads of this process.
std::unique_ptr<Rendezvous> make_thread_rendezvous(int n_pes, double timeout_seconds);

}  // namespace tilewire::comm
