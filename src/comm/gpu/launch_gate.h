#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "comm/gpu/dependencies.h"

namespace tilewire::comm {

/// Holds back launches that can wait for another PE, until it is safe for them to spin.
///
/// While any kernel of the process runs, the driver blocks whoever loads code or frees memory. If
/// PE 0's kernel waits for PE 1 while PE 1 is still loading its own, both hang. So such a launch
/// is held until each other PE has nothing more to do on the host first: it is held here too, waits
/// in a host collective, is stuck behind its stream, or has ended. Then one thread submits those
/// held launches that can end, before any PE goes on, so that none starts to load while another
/// has yet to submit. A launch that needs a later one, such as that of a member who is still at
/// another team's collective, is deferred.
///
/// That rests on a forecast, and the gate cannot see all that a PE may block on. So a deferred
/// launch goes as soon as it has what it lacked, and otherwise after a moment without progress.
class LaunchGate {
 public:
  using Clock = std::chrono::steady_clock;

  using Query = std::function<bool()>;

  /// A launch goes ahead alone once it has been held for `timeout`, unless `suspends_timeout` says
  /// that there is a reason for the delay. No time counts against a deferred one while a PE
  /// compiles.
  LaunchGate(int n_pes, Clock::duration timeout, Query suspends_timeout = {},
             Query is_compiling = {})
      : members_(n_pes),
        dependencies_(n_pes),
        timeout_(timeout),
        suspends_timeout_(std::move(suspends_timeout)),
        is_compiling_(std::move(is_compiling)) {}

  /// Returns when `submit` has run, on this thread or another, and throws what it threw. `poll` is
  /// called now and then, with no lock held, and may end the hold by throwing.
  void pass(int pe, const std::function<void()>& submit, const std::function<void()>& poll,
            std::uint32_t kernel = 0, ChannelUses uses = {});

  /// Says that `pe` has submitted a launch that cannot wait.
  void note_signals(int pe, ChannelUses uses);
  /// Drops what it knows of the signals to `pe` on these channels.
  void forget(int pe, std::span<const std::int64_t> channels);
  /// Says that a graph holds a launch that can wait. Its replays will not pass here.
  void note_capture();

  /// Says that `pe` is about to wait until all `size` members of a team have called this.
  void note_host_collective(int pe, std::int64_t team, int size);
  /// Says that `pe` starts or stops waiting for its stream.
  void note_draining(int pe, bool draining);
  void note_end(int pe);

 private:
  struct Member {
    const std::function<void()>* held = nullptr;
    /// How long that launch has been deferred: in all, and since the last progress.
    Clock::duration deferred_for{};
    Clock::duration stalled_for{};
    std::exception_ptr error;
    std::optional<std::int64_t> waits_for_team;
    std::optional<Clock::time_point> draining_since;
    bool ended = false;
  };

  void open_if_due();
  /// Counts `elapsed` against a deferred launch, and says whether it has been deferred too long.
  [[nodiscard]] bool is_overdue(Member& member, Clock::duration elapsed) const;
  void open(Dependencies::Choice choice);
  [[nodiscard]] PeSet held() const;
  [[nodiscard]] bool is_any_draining() const;
  [[nodiscard]] bool may_streams_need_held() const;

  std::mutex mutex_;
  std::condition_variable opened_;
  std::vector<Member> members_;
  Dependencies dependencies_;
  bool has_graphs_ = false;
  Clock::duration timeout_;
  Query suspends_timeout_;
  Query is_compiling_;
};

}  // namespace tilewire::comm
