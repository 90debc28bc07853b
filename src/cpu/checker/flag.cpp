#include "cpu/checker/flag.h"

#include <algorithm>

#include "cpu/flag_values.h"

namespace tilewire::cpu::check {

using ir::Compare;

namespace {

constexpr std::size_t kCheckpointInterval = 32;
/// Any wait may weigh this many signals. More come out of its flag's allowance.
constexpr std::size_t kFewSignals = 32;
constexpr std::size_t kLeastAllowance = 4096;
constexpr std::size_t kAllowanceForEachSignal = 4;

}  // namespace

bool Condition::is_met_by(std::int64_t seen, int width) const {
  return flag_passes(seen, compare, value, width);
}

Condition Condition::negated() const {
  using enum Compare;
  constexpr std::array kOpposites{lt, le, gt, ge, ne, eq};
  return {kOpposites.at(static_cast<std::size_t>(compare)), value};
}

std::int64_t Flag::wrap(std::uint64_t bits) const { return wrapped(bits, width_); }

std::int64_t Flag::difference(std::int64_t a, std::int64_t b) const {
  return wrap(static_cast<std::uint64_t>(a) - b);
}

bool Flag::passes(std::int64_t value, Condition condition) const {
  return condition.is_met_by(value, width_);
}

std::int64_t Flag::value_after(std::size_t count) const {
  return count == 0 ? initial_ : signals_[count - 1].after;
}

std::int64_t Flag::step_of(std::size_t signal) const {
  return difference(value_after(signal + 1), value_after(signal));
}

bool Flag::follows(std::size_t signal, const Waiter& waiter) const {
  if (signal < waiter.seen) return false;
  const Point& sent = signals_[signal].access->point;
  return sent.knows(waiter.point.moment) || sent.knows(in_lane(waiter.point.moment, kProgressLane));
}

/// Whoever knows a signal knows what it gives. A lane tells too little of one that releases.
bool Flag::is_known_at(const Point& point, std::size_t signal) const {
  const Access& access = *signals_[signal].access;
  return access.site->releases() ? point.knows(access.point.moment) : access.precedes(point);
}

bool Flag::has_seen(std::size_t signal, const Waiter& waiter) const {
  return signal < waiter.seen && is_known_at(waiter.point, signal);
}

void Flag::add(Signal signal) {
  if (signal.change == Change::set) set_before_last_ = std::exchange(last_set_, size());
  only_adds_ = only_adds_ && signal.change == Change::add;
  all_release_ = all_release_ && signal.gives.knows(signal.access->point.moment);
  // Measured from the first value too, so that a search never meets a wrap.
  rises_ =
      rises_ && difference(signal.after, value()) >= 0 && difference(signal.after, initial_) >= 0;
  falls_ =
      falls_ && difference(value(), signal.after) >= 0 && difference(initial_, signal.after) >= 0;
  signals_.push_back(std::move(signal));
}

const Access* Flag::rival_of_newest() const {
  const Signal& newest = signals_.back();
  const auto is_rival = [&](const Signal& other) {
    if (other.access->site->code != ir::OpCode::signal) return false;
    const bool both_set = other.change == Change::set && newest.change == Change::set;
    // Of two values that are set, either may be meant to win. A zero is meant to clear.
    if (both_set && (other.after == 0) == (newest.after == 0)) return false;
    return !other.access->precedes(newest.access->point);
  };
  if (newest.access->site->code != ir::OpCode::signal || !last_set_) return nullptr;
  const bool sets = newest.change == Change::set;
  const std::size_t begin = sets ? set_before_last_.value_or(0) : *last_set_;
  for (std::size_t i = begin, end = sets ? size() - 1 : begin + 1; i < end; ++i) {
    if (is_rival(signals_[i])) return signals_[i].access.get();
  }
  return nullptr;
}

std::size_t Flag::prefix_known_at(const Point& point, std::size_t most) {
  if (!point.known) return 0;
  const Moment& moment = point.moment;
  // Ticks start at 1, so this is known to whoever knows the launches before.
  const Moment launch_start{moment.pe, 0, moment.launch, 0};
  Hint& of_block = derived_.hints[{moment.pe, moment.block}];
  Hint& of_launch = derived_.hints.try_emplace({moment.pe, -1}, Point{launch_start}).first->second;
  std::size_t count = 0;
  if (of_block.revision == of_block.point.revision() && point.knows(of_block.point.moment)) {
    count = of_block.count;
  }
  const bool knows_launch_hint = point.knows(of_launch.point.moment);
  if (knows_launch_hint) count = std::max(count, of_launch.count);
  if (all_release_ && !last_set_ && derived_.sequence_length > count &&
      point.known->clock.covers(derived_.sequence)) {
    count = derived_.sequence_length;
  }
  // A recent signal that it knows vouches for all that this one knew.
  const std::size_t last = std::min(most, derived_.prefixes.size());
  for (std::size_t back = 1; count + back <= last; back *= 2) {
    const Point& gives = signals_[last - back].gives;
    if (!gives.known || !point.knows(gives.moment)) continue;
    count = std::max(count, sure_prefix_of(last - back));
    break;
  }
  count = std::min(count, most);
  for (; count < most && is_known_at(point, count); ++count) {
    const Moment& sent = signals_[count].access->point.moment;
    const bool was_known_at_start = sent.pe == moment.pe && sent.launch < moment.launch;
    if (knows_launch_hint && was_known_at_start && count == of_launch.count) {
      of_launch = {{launch_start}, count + 1};
    }
  }
  of_block = {point, count, point.revision()};
  return count;
}

std::size_t Flag::sure_prefix_of(std::size_t signal) const {
  const bool holds = signal < derived_.prefixes.size() &&
                     derived_.revisions[signal] == signals_[signal].gives.revision();
  return holds ? derived_.prefixes[signal] : 0;
}

/// From the result on, every signal hands on the first `prefix`.
std::size_t Flag::end_of_rivals(std::size_t prefix) {
  std::vector<std::size_t>& prefixes = derived_.prefixes;
  std::vector<std::size_t>& laggards = derived_.laggards;
  for (std::size_t i = prefixes.size(); i < size(); ++i) {
    const std::size_t known = prefix_known_at(signals_[i].gives, i);
    prefixes.push_back(known);
    derived_.revisions.push_back(signals_[i].gives.revision());
    while (!laggards.empty() && prefixes[laggards.back()] >= known) laggards.pop_back();
    laggards.push_back(i);
  }
  const auto end = std::ranges::partition_point(
      laggards, [&](std::size_t signal) { return prefixes[signal] < prefix; });
  return end == laggards.begin() ? prefix : *std::prev(end) + 1;
}

VectorClock Flag::sequence(std::size_t count) {
  VectorClock clock;
  if (count == 0) return clock;
  const Signal& last = signals_[count - 1];
  const bool last_knows_all = sure_prefix_of(count - 1) == count - 1;
  if (last.change == Change::set || last_knows_all) {
    last.gives.add_to(clock);
    return clock;
  }
  std::vector<VectorClock>& checkpoints = derived_.checkpoints;
  std::size_t& i = derived_.sequence_length;
  if (!checkpoints.empty()) {
    const std::size_t nearest = std::min(count / kCheckpointInterval, checkpoints.size() - 1);
    if (i > count || i < nearest * kCheckpointInterval) {
      i = nearest * kCheckpointInterval;
      derived_.sequence = checkpoints[nearest];
    }
  }
  for (; i < count; ++i) {
    if (i == checkpoints.size() * kCheckpointInterval) checkpoints.push_back(derived_.sequence);
    if (signals_[i].change == Change::set) derived_.sequence = {};
    signals_[i].gives.add_to(derived_.sequence);
  }
  return derived_.sequence;
}

Verdict Flag::verdict_on(std::size_t count) const {
  if (count == 0) return Verdict::stale;
  return signals_[count - 1].gives.known ? Verdict::acquired : Verdict::relaxed;
}

Flag::Acquired Flag::acquired_in_order(std::size_t seen) {
  return {sequence(seen), seen == 0 ? Verdict::acquired : verdict_on(seen)};
}

Flag::Acquired Flag::acquired_by_wait(const Point& point, Condition condition, std::size_t seen) {
  const Waiter waiter{point, condition, seen};
  const std::size_t known = prefix_known_at(point, seen);
  const std::optional<std::size_t> count = first_to_pass(waiter, known);
  if (count == known) return {{}, Verdict::stale};
  std::optional<Acquired> acquired = count ? without_rivals(waiter, *count) : std::nullopt;
  if (!acquired) acquired = among_senders(waiter, known);
  if (!acquired) acquired = among_rivals(waiter, known);
  return acquired ? std::move(*acquired) : acquired_in_order(count.value_or(seen));
}

bool Flag::can_afford(std::size_t signals) {
  if (signals <= kFewSignals) return true;
  if (derived_.weighed + signals > kLeastAllowance + kAllowanceForEachSignal * size()) return false;
  derived_.weighed += signals;
  return true;
}

/// For a flag that moves one way: the least number of signals, from `known` on, with which it
/// passes. Absent for any other flag, and where it takes a look at each signal to tell.
std::optional<std::size_t> Flag::first_to_pass(const Waiter& waiter, std::size_t known) const {
  if (!rises_ && !falls_) return std::nullopt;
  const Condition condition = waiter.condition;
  const bool passes_at_once = passes(value_after(known), condition);
  // An equality can stop holding, and then hold again for some other set of signals.
  const bool is_bound = condition.compare != Compare::eq && condition.compare != Compare::ne;
  if (passes_at_once) {
    const bool is_sure = is_bound || condition.compare == Compare::eq || known == waiter.seen ||
                         (difference(value_after(known), condition.value) > 0) == rises_;
    return is_sure ? std::optional(known) : std::nullopt;
  }
  const Condition reached = condition.compare == Compare::eq
                                ? Condition{rises_ ? Compare::ge : Compare::le, condition.value}
                                : condition;
  const auto enough =
      std::partition_point(signals_.begin() + known, signals_.begin() + waiter.seen,
                           [&](const Signal& signal) { return !passes(signal.after, reached); });
  const std::size_t count = enough - signals_.begin() + 1;
  return count <= waiter.seen ? std::optional(count) : std::nullopt;
}

/// The usual cases, in time that does not grow with the signals: a count that is just reached, and
/// signals that follow one another. The wait passes with `count` signals, and not with fewer.
std::optional<Flag::Acquired> Flag::without_rivals(const Waiter& waiter, std::size_t count) {
  if (end_of_rivals(count) != count) return std::nullopt;
  const std::int64_t one_short = wrap(static_cast<std::uint64_t>(value_after(count)) +
                                      static_cast<std::uint64_t>(rises_ ? -1 : 1));
  const bool needs_all = only_adds_ && !passes(one_short, waiter.condition);
  if (!needs_all && derived_.prefixes[count - 1] != count - 1) return std::nullopt;
  return Acquired{sequence(count), verdict_on(count)};
}

void Flag::index_senders() {
  for (; indexed_ < size(); ++indexed_) {
    const std::int64_t step = step_of(indexed_);
    if (step == 0) continue;
    const Moment& sent = signals_[indexed_].access->point.moment;
    Sender& sender = senders_[{sent.pe, sent.launch, sent.block}];
    sender.signals.push_back(indexed_);
    sender.sums.push_back(sender.sums.back() + step);
    sender.has_one_sign = sender.has_one_sign && (step > 0) == (step_of(sender.signals[0]) > 0);
  }
}

/// For many adds from few blocks, as on a semaphore. Each add of a block hands on those before it,
/// so no more of them matter than could end the wait alone.
std::optional<Flag::Acquired> Flag::among_senders(const Waiter& waiter, std::size_t known) {
  if (!only_adds_ || size() - known <= kFewSignals) return std::nullopt;
  index_senders();
  if (2 * senders_.size() > size() - known || !can_afford(senders_.size())) return std::nullopt;

  OpenAdds adds{static_cast<std::uint64_t>(initial_), {}};
  std::vector<std::span<const std::size_t>> runs;
  for (const auto& [block, sender] : senders_) {
    const auto first = std::ranges::partition_point(
        sender.signals, [&](std::size_t signal) { return has_seen(signal, waiter); });
    const auto last = std::partition_point(
        first, sender.signals.end(), [&](std::size_t signal) { return !follows(signal, waiter); });
    adds.value += sender.sums[first - sender.signals.begin()];
    if (first == last) continue;
    const bool agrees = runs.empty() || (step_of(*first) > 0) == (step_of(runs[0][0]) > 0);
    if (!sender.has_one_sign || !agrees) return std::nullopt;
    runs.emplace_back(first, last);
  }
  if (passes(wrap(adds.value), waiter.condition)) return Acquired{{}, Verdict::stale};

  const std::int64_t gap = difference(waiter.condition.value, wrap(adds.value));
  const std::uint64_t distance = gap < 0 ? -static_cast<std::uint64_t>(gap) : gap;
  std::size_t total = 0;
  for (std::span<const std::size_t>& run : runs) {
    run = run.first(std::min<std::uint64_t>(run.size(), distance + 1));
    total += run.size();
  }
  if (!can_afford(total)) return std::nullopt;
  for (const auto& run : runs) adds.signals.insert(adds.signals.end(), run.begin(), run.end());
  std::ranges::sort(adds.signals);
  return by_adding(waiter.condition, adds);
}

/// Each change that is not an add opens a series of adds. The wait could have ended in any series
/// that it can still see, and so acquires what all of those have in common.
std::optional<Flag::Acquired> Flag::among_rivals(const Waiter& waiter, std::size_t known) {
  if (!can_afford(waiter.seen - known)) return std::nullopt;
  std::size_t begin = known;
  std::size_t first_end = known;  // the wait cannot see the values before this many signals
  for (std::size_t i = known; i < waiter.seen; ++i) {
    if (!has_seen(i, waiter)) continue;
    first_end = i + 1;
    if (signals_[i].change != Change::add) begin = i + 1;
  }
  while (first_end < waiter.seen && !passes(value_after(first_end), waiter.condition)) ++first_end;
  const std::size_t end = std::max(first_end, end_of_rivals(first_end));
  if (end > waiter.seen && !can_afford(end - waiter.seen)) return std::nullopt;

  std::optional<Acquired> common;
  for (std::size_t from = begin; from <= end;) {
    std::size_t to = from;
    while (to < end && signals_[to].change == Change::add) ++to;
    if (std::optional<Acquired> option = by_adding(waiter.condition, open_adds(waiter, from, to))) {
      if (from > begin) {
        option->clock.join(sequence(from));
        if (option->verdict == Verdict::stale) option->verdict = verdict_on(from);
      }
      if (!common) {
        common = std::move(option);
      } else if (!option->clock.covers(common->clock)) {
        const std::array<VectorClock::Vote, 2> votes{{{&common->clock, 1}, {&option->clock, 1}}};
        common = {VectorClock::vote(votes, 1), Verdict::ambiguous};
      }
    }
    if (to < end && follows(to, waiter)) break;
    from = to + 1;
  }
  return common ? std::move(*common) : acquired_in_order(waiter.seen);
}

Flag::OpenAdds Flag::open_adds(const Waiter& waiter, std::size_t begin, std::size_t end) const {
  OpenAdds adds{static_cast<std::uint64_t>(value_after(begin)), {}};
  for (std::size_t i = begin; i < end; ++i) {
    if (has_seen(i, waiter)) {
      adds.value += step_of(i);
    } else if (step_of(i) != 0 && !follows(i, waiter)) {
      adds.signals.push_back(i);
    }
  }
  return adds;
}

/// What a wait needs of `adds`. Absent if they cannot end it.
std::optional<Flag::Acquired> Flag::by_adding(Condition condition, const OpenAdds& adds) const {
  std::uint64_t value = adds.value;
  const std::vector<std::size_t>& open = adds.signals;
  if (passes(wrap(value), condition)) return Acquired{{}, Verdict::stale};
  if (open.empty()) return std::nullopt;

  const bool upwards = step_of(open[0]) > 0;
  if (std::ranges::any_of(open, [&](std::size_t i) { return (step_of(i) > 0) != upwards; })) {
    // Adds of both signs count in the order that they had.
    VectorClock clock;
    for (const std::size_t i : open) {
      signals_[i].gives.add_to(clock);
      value += step_of(i);
      if (passes(wrap(value), condition)) return Acquired{clock, verdict_on(i + 1)};
    }
    return std::nullopt;
  }

  const auto along = [upwards](std::uint64_t step) { return upwards ? step : -step; };
  std::uint64_t needed = along(difference(condition.value, wrap(value)));
  if (!passes(condition.value, condition)) ++needed;
  if (static_cast<std::int64_t>(needed) <= 0 || !passes(wrap(value + along(needed)), condition)) {
    return std::nullopt;
  }
  std::vector<VectorClock> clocks(open.size());
  std::vector<VectorClock::Vote> votes;
  std::uint64_t total = 0;
  for (const std::size_t i : open) {
    VectorClock& clock = clocks[votes.size()];
    signals_[i].gives.add_to(clock);
    votes.push_back({&clock, std::min(along(step_of(i)), needed)});
    total += votes.back().weight;
  }
  if (total < needed) return std::nullopt;
  return Acquired{VectorClock::vote(votes, total - needed),
                  total > needed ? Verdict::ambiguous : verdict_on(open.back() + 1)};
}

}  // namespace tilewire::cpu::check
