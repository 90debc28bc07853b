#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "cpu/block.h"
#include "cpu/debug_state.h"
#include "cpu/peers.h"
#include "cpu/steps/collective_matcher.h"
#include "cpu/waiting.h"
#include "cpu/world.h"

namespace tilewire::cpu {

class World::State {
 public:
  State(int n_pes, double timeout_seconds)
      : n_pes(n_pes), timeout_seconds(timeout_seconds), traffic(n_pes), members_(n_pes) {}

  /// Sleeps until `condition` is over. Throws on a deadlock, on its deadline, and in a dead world.
  void sleep(int pe, const WaitCondition& condition, const InterruptPoll& poll);
  /// Makes `pe` look at its condition again. Costs next to nothing if it is awake.
  void wake(int pe);

  std::vector<std::string> all_gather(int pe, const ir::Team& team, std::string_view what,
                                      std::string bytes, const InterruptPoll& poll);
  [[nodiscard]] std::shared_ptr<void> note_compile();
  [[nodiscard]] bool excuses_delay() const;
  /// Whether a PE of this process is compiling; and the news that a PE of another one is.
  [[nodiscard]] bool is_compiling() const { return compiles_ > 0; }
  void note_distant_compile() { last_compile_end_ = Clock::now(); }
  void finish(int pe);
  void fail(int pe, std::exception_ptr error);
  [[nodiscard]] std::optional<Failure> failure() const;
  void throw_if_dead(int pe) const;

  /// Completes this process's writes to the memory of PEs that it cannot map.
  void quiet() const {
    if (peers != nullptr) peers->quiet();
  }
  CollectiveMatcher& meetings() { return meetings_; }

  /// Set before the first launch if the other PEs are processes, and otherwise null.
  Peers* peers = nullptr;
  const int n_pes;
  const double timeout_seconds;
  /// Set before the first launch if the world is checked or seeded, and otherwise null.
  std::unique_ptr<DebugState> debug_state;
  /// By PE; null unless that PE counts. Only its own thread touches an entry.
  std::vector<std::shared_ptr<Traffic>> traffic;

 private:
  class GatheringBlockage;

  /// One `all_gather` of a team.
  struct Gathering {
    std::vector<std::string> given;  // by rank in the team
    std::vector<int> absent;         // world ranks
  };

  struct Member {
    std::atomic<const WaitCondition*> condition = nullptr;  // null while it runs
    std::condition_variable woken;
    bool finished = false;
  };

  // These need the lock.
  void check_for_deadlock(int pe);
  bool release_one();
  void mark_dead(int pe, std::exception_ptr error);
  void wake_all();

  std::mutex mutex_;
  std::vector<Member> members_;
  std::unordered_map<std::int64_t, std::shared_ptr<Gathering>> open_gatherings_;  // by team
  std::atomic<int> compiles_ = 0;
  std::atomic<Clock::time_point> last_compile_end_{};
  std::atomic<bool> dead_ = false;
  Failure failure_{};  // never changes once `dead_` is set
  CollectiveMatcher meetings_;
};

}  // namespace tilewire::cpu
