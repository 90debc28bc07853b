#include "comm/launch_gate.h"

#include <algorithm>
#include <utility>

namespace tilewire::comm {
namespace {

using namespace std::chrono_literals;
using Reason = Dependencies::Reason;

constexpr auto kPollPeriod = 20ms;

/// A PE that waits this long for its stream may be waiting for a held launch. One that returns
/// sooner may go on to load code, so it does not count as ready.
constexpr auto kStuckAfter = 250ms;

}  // namespace

void LaunchGate::pass(int pe, const std::function<void()>& submit,
                      const std::function<void()>& poll, Contacts contacts) {
  Member& me = members_[pe];
  std::unique_lock lock(mutex_);
  me.held = &submit;
  me.deadline = Clock::now() + patience_;
  dependencies_.propose(pe, contacts);
  open_if_all_are_ready();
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
    if (me.held && Clock::now() >= me.deadline && !(is_excused_ && is_excused_())) {
      open({held(), Reason::unknown});
    }
    open_if_all_are_ready();
  }
  if (me.error) std::rethrow_exception(std::exchange(me.error, nullptr));
}

void LaunchGate::note_signals(int pe, Contacts contacts) {
  const std::lock_guard lock(mutex_);
  dependencies_.propose(pe, contacts);
  dependencies_.note_submitted(only(pe));
}

void LaunchGate::forget(int pe, std::span<const std::int64_t> channels) {
  const std::lock_guard lock(mutex_);
  for (const std::int64_t channel : channels) dependencies_.forget(pe, channel);
}

void LaunchGate::note_capture() {
  const std::lock_guard lock(mutex_);
  has_graphs_ = true;
}

void LaunchGate::note_meeting(int pe, std::int64_t team, int size) {
  const std::lock_guard lock(mutex_);
  members_[pe].waits_for_team = team;
  if (std::ranges::count(members_, team, &Member::waits_for_team) == size) {
    for (Member& member : members_) {
      if (member.waits_for_team == team) member.waits_for_team.reset();
    }
  }
  open_if_all_are_ready();
}

void LaunchGate::note_draining(int pe, bool draining) {
  const std::lock_guard lock(mutex_);
  members_[pe].draining_since = draining ? std::optional(Clock::now()) : std::nullopt;
  if (!draining) members_[pe].may_spin = false;
}

void LaunchGate::note_end(int pe) {
  const std::lock_guard lock(mutex_);
  members_[pe].ended = true;
  open_if_all_are_ready();
}

void LaunchGate::open_if_all_are_ready() {
  const PeSet pes = held();
  if (pes == 0) return;
  const auto is_idle = [](const Member& pe) { return pe.held || pe.ended || pe.waits_for_team; };
  const auto is_ready = [&](const Member& pe) {
    return is_idle(pe) || (pe.draining_since && Clock::now() - *pe.draining_since > kStuckAfter);
  };
  if (!std::ranges::all_of(members_, is_ready)) return;
  const Dependencies::Choice choice = dependencies_.choose(pes);
  // A PE whose stream is merely slow may yet make the launch that these need.
  const auto is_last_resort = [&](const Member& pe) { return is_idle(pe) || may_be_stuck(pe); };
  if (choice.reason != Reason::unknown || std::ranges::all_of(members_, is_last_resort)) {
    open(choice);
  }
}

/// `member` is draining its stream, which a barrier may have put behind any other.
bool LaunchGate::may_be_stuck(const Member& member) const {
  return has_graphs_ || std::ranges::any_of(members_, &Member::may_spin) ||
         Clock::now() - *member.draining_since > patience_ / 2;
}

PeSet LaunchGate::held() const {
  PeSet pes = 0;
  for (int pe = 0; pe < std::ssize(members_); ++pe) pes |= members_[pe].held ? only(pe) : 0;
  return pes;
}

void LaunchGate::open(Dependencies::Choice choice) {
  for (int pe = 0; pe < std::ssize(members_); ++pe) {
    Member& member = members_[pe];
    if (!member.held) continue;
    if ((choice.pes & only(pe)) == 0) {
      // If the chosen launches need this one after all, it must go before they time out.
      if (choice.reason != Reason::exchange) {
        member.deadline = std::min(member.deadline, Clock::now() + patience_ / 2);
      }
      continue;
    }
    try {
      (*member.held)();
    } catch (...) {
      member.error = std::current_exception();
    }
    member.held = nullptr;
    member.may_spin = member.may_spin || choice.reason == Reason::unknown;
  }
  dependencies_.note_submitted(choice.pes);
  opened_.notify_all();
}

}  // namespace tilewire::comm
