#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/argument.h"
#include "support/descriptor.h"
#include "sync/compile_tracker.h"
#include "sync/wait.h"

namespace tilewire::sync {

class Transport;

inline constexpr int kMaxPes = 72;  // the GPUs of an NVL72 rack

/// The error that has aborted a world.
struct Failure {
  int pe;  // -1 if it came from no PE, such as Ctrl-C in the thread that started them
  std::exception_ptr error;
};

/// Where the PEs of a world exchange bytes, wait for each other, and learn that one has finished or
/// failed. Barriers, agreement on a call and the exchange of memory handles are built on it.
///
/// A PE counts as running unless it is inside `all_gather` or `sleep`, or has called `finish`. So a
/// deadlock is seen exactly: it is the moment when no PE runs and no wait can end. A PE that polls
/// or compiles is running, and only the timeout ends a wait for it.
///
/// Every member is thread-safe. One that takes `pe` is called for a PE of this process.
class Rendezvous {
 public:
  /// `timeout_seconds` bounds each wait.
  Rendezvous(int n_pes, double timeout_seconds)
      : n_pes_(n_pes), timeout_seconds_(timeout_seconds), compiles_(timeout_seconds) {}
  virtual ~Rendezvous() = default;

  [[nodiscard]] int n_pes() const { return n_pes_; }
  [[nodiscard]] double timeout_seconds() const { return timeout_seconds_; }
  [[nodiscard]] CompileTracker& compiles() { return compiles_; }

  /// Whether `pe`, which may be any, lives in this process.
  [[nodiscard]] virtual bool is_local(int pe) const = 0;
  [[nodiscard]] std::vector<int> local_pes() const;
  /// Whether it lives on this machine.
  [[nodiscard]] virtual bool is_neighbour(int pe) const = 0;
  /// The same for all of a team's members.
  [[nodiscard]] bool are_local(const ir::Team& team) const;
  [[nodiscard]] bool are_neighbours(const ir::Team& team) const;

  /// Collective, where PEs are processes: a rank for this one that no other PE on its machine has,
  /// nor as far as can be told any other process of the job. Nothing where they are threads.
  virtual std::optional<int> agree_on_local_rank() { return std::nullopt; }

  /// Null where PEs are threads.
  [[nodiscard]] virtual Transport* transport() { return nullptr; }

  /// Returns what each member of `team` gave, in the team's order, once all have made their
  /// matching call; what each did before is then visible to all. Calls match in order for each
  /// team. `what` names the call in errors, as in "world.barrier()". It throws as `sleep` does.
  virtual std::vector<std::string> all_gather(int pe, const ir::Team& team, std::string_view what,
                                              std::string bytes, const InterruptPoll& poll) = 0;

  /// Collective: a copy of each member's descriptor, in the team's order. There is none for `pe`
  /// itself, for a member that gave none, and for one on another machine.
  virtual std::vector<Descriptor> exchange_descriptors(int pe, const ir::Team& team,
                                                       const Descriptor& mine) = 0;

  /// Returns once `condition` is over. On a deadlock or its deadline it marks the world dead and
  /// throws, and in a dead world it throws as `throw_if_dead` does.
  virtual void sleep(int pe, const WaitCondition& condition, const InterruptPoll& poll) = 0;
  /// Makes `pe`, which may be any, test its condition again. Next to free if it is awake.
  virtual void wake(int pe) = 0;

  /// What a long wait on the host must call now and then, and which throws to end it. Null where
  /// another thread watches for interrupts, and fails the world.
  [[nodiscard]] virtual const InterruptPoll* interrupt_poll() const { return nullptr; }

  /// Says that `pe` will make no more calls. If that leaves the others in a deadlock, one of them
  /// reports it.
  virtual void finish(int pe) noexcept = 0;

  /// Marks the world dead, which ends every wait in it. Only the first failure counts.
  void fail(int pe, std::exception_ptr error) noexcept;
  /// The first failure of any PE, wherever it lives.
  [[nodiscard]] std::optional<Failure> failure() const {
    return dead_ ? std::optional(failure_) : std::nullopt;
  }
  /// Throws the first failure again if it was this PE's, and otherwise a `peer_failed` error that
  /// quotes it.
  void throw_if_dead(int pe) const;

 protected:
  /// As `fail`, but tells nobody. False if the world was dead already.
  bool record_failure(int pe, std::exception_ptr error) noexcept;
  /// Tells the other PEs why the world is dead. Called at most once.
  virtual void announce(const Failure& failure) noexcept = 0;

 private:
  const int n_pes_;
  const double timeout_seconds_;
  CompileTracker compiles_;

  std::mutex failure_mutex_;
  std::atomic<bool> dead_ = false;
  Failure failure_{};  // never changes once `dead_` is set
};

/// For PEs that are all threads of this process.
std::unique_ptr<Rendezvous> make_thread_rendezvous(int n_pes, double timeout_seconds);

}  // namespace tilewire::sync
