#include "comm/launch_gate.h"

#include <algorithm>
#include <utility>

namespace tilewire::comm {
namespace {

using namespace std::chrono_literals;

constexpr auto kPollPeriod = 20ms;

/// A PE that waits this long for its stream may be waiting for a held launch. One that returns
/// sooner may go on to load code, so it does not count as ready.
constexpr auto kStuckAfter = 250ms;

}  // namespace

void LaunchGate::pass(int pe, const std::function<void()>& submit,
                      const std::function<void()>& poll) {
  const Clock::time_point deadline = Clock::now() + patience_;
  Member& me = members_[pe];
  std::unique_lock lock(mutex_);
  me.held = &submit;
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
    if (me.held && Clock::now() >= deadline && !(is_excused_ && is_excused_())) open();
    open_if_all_are_ready();
  }
  if (me.error) std::rethrow_exception(std::exchange(me.error, nullptr));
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
}

void LaunchGate::note_end(int pe) {
  const std::lock_guard lock(mutex_);
  members_[pe].ended = true;
  open_if_all_are_ready();
}

void LaunchGate::open_if_all_are_ready() {
  if (std::ranges::none_of(members_, &Member::held)) return;
  const auto ready = [](const Member& pe) {
    return pe.held || pe.ended || pe.waits_for_team ||
           (pe.draining_since && Clock::now() - *pe.draining_since > kStuckAfter);
  };
  if (std::ranges::all_of(members_, ready)) open();
}

void LaunchGate::open() {
  for (Member& pe : members_) {
    if (!pe.held) continue;
    try {
      (*pe.held)();
    } catch (...) {
      pe.error = std::current_exception();
    }
    pe.held = nullptr;
  }
  opened_.notify_all();
}

}  // namespace tilewire::comm
