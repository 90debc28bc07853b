#include "cpu/checker/ordering.h"

namespace tilewire::cpu::check {
namespace {

/// How many steps and reliances are always remembered.
constexpr std::size_t kRemembered = 1 << 15;

/// Each replay can take a little more from what waits in a long chain know. Those that it is too
/// late for keep more than they should, which may hide a race and invents none.
constexpr std::size_t kMostReplays = 8;

template <class T>
void keep_newest(std::deque<T>& entries) {
  if (entries.size() > kRemembered) entries.erase(entries.begin(), entries.end() - kRemembered);
}

}  // namespace

Flag::Acquired Ordering::outcome_of(Step& step) {
  Flag::Acquired acquired{{}, Verdict::none};
  if (step.flag) {
    acquired = step.condition ? step.flag->acquired_by_wait(step.before, *step.condition, step.seen)
                              : step.flag->acquired_in_order(step.seen);
    step.considered = step.flag->total();
  }
  step.source.add_to(acquired.clock);
  acquired.clock.join(step.before.known->clock);
  const Timestamp& timestamp = step.before.timestamp;
  if (step.passes_launch) acquired.clock.add_launches_before(timestamp.pe, timestamp.launch + 1);
  return acquired;
}

Ordering::Reading Ordering::take(Step step) {
  auto [clock, verdict] = outcome_of(step);
  Ref<Knowledge> result = step.result = Ref<Knowledge>::make(std::move(clock));
  // With no step before it, and no flag, nothing can ever change it.
  if (step.flag || is_open()) steps_.push_back(std::move(step));
  return {std::move(result), verdict};
}

Ref<Knowledge> Ordering::learn(const Ref<Knowledge>& before, const Point& source) {
  return take({.before = {{}, before}, .source = source}).known;
}

Ref<Knowledge> Ordering::pass_launch(const Ref<Knowledge>& before, int pe, std::int64_t launch) {
  return take({.before = {{.pe = pe, .launch = launch}, before}, .passes_launch = true}).known;
}

Ordering::Reading Ordering::read_flag(const Point& reader, const Ref<Flag>& flag, std::size_t seen,
                                      std::optional<Condition> condition) {
  return take({.before = reader, .flag = flag, .condition = condition, .seen = seen});
}

/// Whether any knowledge has become less.
bool Ordering::replay(bool everything) {
  for (const Step& step : steps_) {
    if (step.flag) everything ? step.flag->reconsider() : step.flag->renew_allowance();
  }
  bool changed = false;
  for (Step& step : steps_) {
    const bool has_news = step.condition && step.flag->total() > step.considered &&
                          step.flag->remembers_all_after(step.seen);
    if (!everything && !has_news) continue;
    const VectorClock clock = outcome_of(step).clock;
    Knowledge& result = *step.result;
    if (clock.covers(result.clock)) continue;
    // Only ever less, so that the replays come to an end.
    const std::array<VectorClock::Vote, 2> votes{{{&clock, 1}, {&result.clock, 1}}};
    result.clock = VectorClock::vote(votes, 1);
    ++result.revision;
    changed = true;
  }
  return changed;
}

std::optional<Ordering::OrderedConflict> Ordering::review() {
  // A small program can afford as many as it needs. With nothing at stake yet, one takes in the
  // late signals before their waits are forgotten.
  const std::size_t most =
      is_relied_on() ? kMostReplays + kRemembered / (steps_.size() + 1) / kMostReplays : 1;
  for (std::size_t replays = 0; replays < most && replay(replays > 0); ++replays) {
    for (const OrderedConflict& conflict : conflicts_) {
      if (!conflict.older->precedes(conflict.newer->point)) return conflict;
    }
  }
  return std::nullopt;
}

bool Ordering::is_full() const {
  return std::max(steps_.size(), conflicts_.size()) >= 2 * kRemembered;
}

void Ordering::forget_oldest() {
  keep_newest(steps_);
  keep_newest(conflicts_);
}

void Ordering::forget_all() {
  steps_.clear();
  conflicts_.clear();
}

}  // namespace tilewire::cpu::check
