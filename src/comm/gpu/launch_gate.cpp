#include "comm/gpu/launch_gate.h"

#include <algorithm>
#include <utility>

namespace tilewire::comm {
namespace {

using namespace std::chrono_literals;

constexpr auto kPollPeriod = 20ms;

/// A PE that waits this long for its stream may be waiting for a held launch. One that returns
/// sooner may go on to load code, so it does not count as ready.
constexpr auto kStuckAfter = 250ms;

/// What a wrong forecast may cost, once for a kernel. Giving up on a right one ends in a timeout,
/// so this leaves time for a PE's ordinary work between two launches.
constexpr LaunchGate::Clock::duration kLongestStall = 2s;

}  // namespace

void LaunchGate::pass(int pe, const std::function<void()>& submit,
                      const std::function<void()>& poll, std::uint32_t kernel, ChannelUses uses) {
  Clock::time_point polled = Clock::now();
  const Clock::time_point deadline = polled + timeout_;
  Member& me = members_[pe];
  std::unique_lock lock(mutex_);
  me.held = &submit;
  me.deferred_for = me.stalled_for = {};
  dependencies_.propose(pe, kernel, uses);
  open_if_due();
  while (!opened_.wait_for(lock, kPollPeriod, [&] { return !me.held; })) {
    lock.unlock();
    try {
      poll();
    } catch (...) {
      lock.lock();
      me.held = nullptr;
      me.error = nullptr;
      throw;
    }
    lock.lock();
    const Clock::time_point now = Clock::now();
    const Clock::duration elapsed = now - std::exchange(polled, now);
    const PeSet deferred = dependencies_.deferred(held());
    if ((deferred & only(pe)) != 0) {
      if (is_overdue(me, elapsed)) open({deferred});
    } else if (me.held && now >= deadline && !(suspends_timeout_ && suspends_timeout_())) {
      open({held()});
    }
    open_if_due();
  }
  if (me.error) std::rethrow_exception(std::exchange(me.error, nullptr));
}

void LaunchGate::note_signals(int pe, ChannelUses uses) {
  const std::lock_guard lock(mutex_);
  dependencies_.propose(pe, 0, uses);
  dependencies_.note_submitted({only(pe), true}, 0);
  open_if_due();
}

void LaunchGate::forget(int pe, std::span<const std::int64_t> channels) {
  const std::lock_guard lock(mutex_);
  for (const std::int64_t channel : channels) dependencies_.forget(pe, channel);
}

void LaunchGate::note_capture() {
  const std::lock_guard lock(mutex_);
  has_graphs_ = true;
}

void LaunchGate::note_host_collective(int pe, std::int64_t team, int size) {
  const std::lock_guard lock(mutex_);
  members_[pe].waits_for_team = team;
  dependencies_.note_caught_up(pe);
  if (std::ranges::count(members_, team, &Member::waits_for_team) == size) {
    for (Member& member : members_) {
      if (member.waits_for_team == team) member.waits_for_team.reset();
    }
  }
  open_if_due();
}

void LaunchGate::note_draining(int pe, bool draining) {
  const std::lock_guard lock(mutex_);
  members_[pe].draining_since = draining ? std::optional(Clock::now()) : std::nullopt;
  if (!draining) dependencies_.note_drained(pe);
}

void LaunchGate::note_end(int pe) {
  const std::lock_guard lock(mutex_);
  members_[pe].ended = true;
  open_if_due();
}

void LaunchGate::open_if_due() {
  const PeSet pes = held();
  if (pes == 0) return;
  // These have had their round, so they need not wait for the other PEs again.
  if (const auto choice = dependencies_.choose_deferred(pes); choice.pes != 0) return open(choice);

  const auto is_idle = [](const Member& pe) { return pe.held || pe.ended || pe.waits_for_team; };
  const auto is_ready = [&](const Member& pe) {
    return is_idle(pe) || (pe.draining_since && Clock::now() - *pe.draining_since > kStuckAfter);
  };
  if (!std::ranges::all_of(members_, is_ready)) return;
  const Dependencies::Choice choice = dependencies_.choose(pes);
  // A PE whose stream is merely slow may yet make the launch that these need.
  const bool is_last_resort = std::ranges::all_of(members_, is_idle) || has_graphs_ ||
                              (may_streams_need_held() && !choice.lacks_partners);
  choice.can_end || is_last_resort ? open(choice) : dependencies_.defer(pes);
}

bool LaunchGate::is_overdue(Member& member, Clock::duration elapsed) const {
  if (is_compiling_ && is_compiling_()) return false;
  const bool is_merely_slow = is_any_draining() && !may_streams_need_held();
  member.deferred_for += elapsed;
  if (!is_merely_slow) member.stalled_for += elapsed;
  // A kernel that needs this launch after all must get it before it times out.
  return member.stalled_for >= kLongestStall || member.deferred_for >= timeout_ / 2;
}

bool LaunchGate::is_any_draining() const {
  return std::ranges::any_of(members_,
                             [](const Member& pe) { return pe.draining_since.has_value(); });
}

/// A barrier may have put any stream behind any other.
bool LaunchGate::may_streams_need_held() const {
  return has_graphs_ || (dependencies_.awaited() & held()) != 0;
}

PeSet LaunchGate::held() const {
  PeSet pes = 0;
  for (int pe = 0; pe < std::ssize(members_); ++pe) pes |= members_[pe].held ? only(pe) : 0;
  return pes;
}

void LaunchGate::open(Dependencies::Choice choice) {
  const PeSet pes = held();
  const bool may_be_stuck = is_any_draining() && may_streams_need_held();
  for (int pe = 0; pe < std::ssize(members_); ++pe) {
    Member& member = members_[pe];
    if (!member.held) continue;
    if ((choice.pes & only(pe)) == 0) {
      // Its partner may be working through the collectives of another team.
      if (!may_be_stuck && dependencies_.lacks_partner(pe, pes)) member.stalled_for = {};
      continue;
    }
    try {
      (*member.held)();
    } catch (...) {
      member.error = std::current_exception();
    }
    member.held = nullptr;
  }
  dependencies_.note_submitted(choice, pes);
  opened_.notify_all();
}

}  // namespace tilewire::comm
