#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cpu/debug_options.h"
#include "ir/argument.h"

namespace tilewire::cpu {

class DebugState;
struct Traffic;

/// Called on the thread that launched or waits, about every 50 ms and with no lock held, so that
/// Ctrl-C is seen. Whatever it throws ends the launch or the wait, and reaches the caller. May be
/// empty.
using InterruptPoll = std::function<void()>;

/// From a rank in `team` to a PE of the world, and from a member's PE to its rank.
inline int member_of(const ir::Team& team, int rank) { return team.start + rank * team.stride; }
inline int rank_of(const ir::Team& team, int pe) { return (pe - team.start) / team.stride; }

/// What the PEs of one process share, each PE being one thread. Every member is thread-safe.
///
/// A PE counts as running unless it is inside `all_gather`, inside a launch whose blocks all wait,
/// or has called `finish`. So a deadlock is seen exactly: it is the moment when no PE runs and no
/// wait can end. A PE that sleeps or compiles is running, and only the timeout ends a wait for it.
class World {
 public:
  struct Failure {
    int pe;  // -1 if it came from no PE, such as Ctrl-C in the thread that started them
    std::exception_ptr error;
  };

  /// `timeout_seconds` bounds each wait.
  World(int n_pes, double timeout_seconds);
  ~World();

  [[nodiscard]] int n_pes() const;
  [[nodiscard]] double timeout_seconds() const;

  /// Returns what each member of `team` gave, once all have made their matching call; what each did
  /// before is then visible to all. `what` names the call in errors, as in "world.barrier()". On a
  /// timeout or a deadlock it marks the world dead and throws, and in a dead world it throws as
  /// `throw_if_dead` does.
  std::vector<std::string> all_gather(int pe, const ir::Team& team, std::string_view what,
                                      std::string bytes, const InterruptPoll& poll = {});

  /// While anyone holds the result, a PE is compiling, and the others' waits do not count against
  /// their timeout.
  [[nodiscard]] std::shared_ptr<void> note_compile();
  [[nodiscard]] bool is_compiling() const;
  /// Whether a PE is compiling, or was less than a timeout ago.
  [[nodiscard]] bool excuses_delay() const;

  /// Puts every launch in the world to the test. It comes before the first, and all the PEs must be
  /// threads of this process.
  DebugState& examine(DebugOptions debug);
  /// Adds what the later launches of `pe` move to `traffic`; null ends that. Called by that PE.
  void count_traffic(int pe, std::shared_ptr<Traffic> traffic);

  /// Says that `pe` will launch and signal nothing more. Never throws: if that leaves the others
  /// in a deadlock, one of them reports it.
  void finish(int pe) noexcept;

  /// Marks the world dead, which ends every wait and launch in it. Only the first call counts.
  void fail(int pe, std::exception_ptr error) noexcept;

  /// The first failure, if the world is dead.
  [[nodiscard]] std::optional<Failure> failure() const;

  /// Throws the first failure again if it was this PE's, and otherwise a `peer_failed` error that
  /// quotes it.
  void throw_if_dead(int pe) const;

  /// The side of the world that launches use.
  class State;
  [[nodiscard]] State& state() const { return *state_; }

 private:
  std::unique_ptr<State> state_;
};

}  // namespace tilewire::cpu
