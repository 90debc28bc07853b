/// Which of a flag's signals a wait could not have returned without.

#include <algorithm>

#include "cpu/checker/flag.h"

namespace tilewire::cpu::check {

using ir::Compare;

namespace {

/// Any wait may weigh this many signals. More come out of its flag's allowance.
constexpr std::size_t kFewSignals = 32;
constexpr std::size_t kLeastAllowance = 4096;
constexpr std::size_t kAllowanceForEachSignal = 4;

}  // namespace

bool Flag::follows(std::size_t signal, const Waiter& waiter) const {
  if (signal < waiter.seen) return false;
  const Point& sent = signals_[signal].access->point;
  return sent.knows(waiter.point.timestamp) ||
         sent.knows(in_lane(waiter.point.timestamp, kProgressLane));
}

bool Flag::has_seen(std::size_t signal, const Waiter& waiter) const {
  return signal < waiter.seen && is_known_at(waiter.point, signal);
}

Flag::Acquired Flag::by_wait(const Waiter& waiter) {
  const std::size_t known = prefix_known_at(waiter.point, waiter.seen);
  const std::optional<std::size_t> count = first_to_pass(waiter, known);
  if (count == known) return {{}, Verdict::stale};
  std::optional<Acquired> acquired = count ? without_rivals(waiter, *count) : std::nullopt;
  if (!acquired) acquired = among_senders(waiter, known);
  if (!acquired) acquired = among_rivals(waiter, known);
  return acquired ? std::move(*acquired) : in_order(count.value_or(waiter.seen));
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
  const Condition condition = waiter.condition;
  if ((!rises_ && !falls_) || condition.is_masked()) return std::nullopt;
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
    const Timestamp& sent = signals_[indexed_].access->point.timestamp;
    Sender& sender = senders_[{sent.pe, sent.launch, sent.block}];
    sender.signals.push_back(indexed_);
    sender.relays = std::max(sender.relays, relayed_by(indexed_));
    sender.sums.push_back(sender.sums.back() + step);
    sender.has_one_sign = sender.has_one_sign && (step > 0) == (step_of(sender.signals[0]) > 0);
  }
}

/// For many adds from few blocks, as on a semaphore. Each add of a block hands on those before it,
/// so no more of them matter than could end the wait alone.
std::optional<Flag::Acquired> Flag::among_senders(const Waiter& waiter, std::size_t known) {
  if (!only_adds_ || waiter.condition.is_masked() || size() - known <= kFewSignals) {
    return std::nullopt;
  }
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
    if (!sender.has_one_sign || !agrees || sender.relays > known) return std::nullopt;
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

/// For a wait among few enough signals to look at each.
std::optional<Flag::Acquired> Flag::among_rivals(const Waiter& waiter, std::size_t known) {
  if (!can_afford(waiter.seen - known)) return std::nullopt;
  std::size_t begin = known;
  std::size_t first_end = known;  // the wait cannot see the values before this many signals
  for (std::size_t i = known; i < waiter.seen; ++i) {
    if (!has_seen(i, waiter)) continue;
    first_end = i + 1;
    if (signals_[i].change == Change::set) begin = i + 1;
  }
  while (first_end < waiter.seen && !passes(value_after(first_end), waiter.condition)) ++first_end;
  const std::size_t end = std::max(first_end, end_of_rivals(first_end));
  if (end > waiter.seen && !can_afford(end - waiter.seen)) return std::nullopt;

  bool only_counts = !waiter.condition.is_masked();
  for (std::size_t i = begin; only_counts && i < end; ++i) {
    const Change change = signals_[i].change;
    only_counts = change == Change::set ||
                  (change == Change::add &&
                   (relayed_by(i) <= begin || has_seen(i, waiter) || follows(i, waiter)));
  }
  return only_counts ? among_series(waiter, begin, end) : by_leaving_out(waiter, begin, end);
}

/// Each set opens a series of adds. The wait could have ended in any series that it can still see,
/// and so acquires what all of those have in common.
Flag::Acquired Flag::among_series(const Waiter& waiter, std::size_t begin, std::size_t end) {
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
  return common ? std::move(*common) : in_order(waiter.seen);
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

/// For any mix of changes, as on a mask of arrivals. The wait needs a signal if the others, in
/// their order, cannot end it. Where those that it needs are not enough, it acquires what the
/// endings that were found have in common.
std::optional<Flag::Acquired> Flag::by_leaving_out(const Waiter& waiter, std::size_t begin,
                                                   std::size_t end) {
  Window window = window_of(waiter, begin, end);
  if (std::optional<Acquired> acquired = by_certain_signals(waiter.condition, window)) {
    return acquired;
  }
  const std::optional<Signals> first = ending_without(end, waiter, window);
  if (!first || !can_afford(first->size() * (end - begin) / kFewSignals)) return std::nullopt;

  std::vector<Signals> endings{*first};
  Signals needed;
  for (const std::size_t signal : *first) {
    if (window.is_certain[signal - begin]) continue;
    if (std::optional<Signals> ending = ending_without(signal, waiter, window)) {
      endings.push_back(std::move(*ending));
    } else {
      needed.push_back(signal);
    }
  }
  for (const std::size_t signal : needed) window.is_certain[signal - begin] = true;
  if (std::optional<Acquired> acquired = by_certain_signals(waiter.condition, window)) {
    if (!needed.empty()) acquired->verdict = verdict_on(needed.back() + 1);
    return acquired;
  }

  std::vector<VectorClock> clocks(endings.size());
  std::vector<VectorClock::Vote> votes;
  for (const Signals& ending : endings) {
    votes.push_back({&(clocks[votes.size()] = given_by(ending)), 1});
  }
  return Acquired{VectorClock::vote(votes, votes.size() - 1), Verdict::ambiguous};
}

Flag::Window Flag::window_of(const Waiter& waiter, std::size_t begin, std::size_t end) const {
  Window window{begin, end, std::vector<bool>(end - begin), begin};
  bool precedes_certain_update = false;
  for (std::size_t i = end; i-- > begin;) {
    if (!precedes_certain_update && !has_seen(i, waiter)) continue;
    window.is_certain[i - begin] = true;
    window.certain_end = std::max(window.certain_end, i + 1);
    precedes_certain_update = precedes_certain_update || signals_[i].change == Change::update;
  }
  return window;
}

/// The signals that would have come by the end of the wait, if `left_out` and all that depends on
/// it had been late. Absent if it would not have ended.
std::optional<Flag::Signals> Flag::ending_without(std::size_t left_out, const Waiter& waiter,
                                                  const Window& window) const {
  Signals come;
  std::int64_t value = value_after(window.begin);
  for (std::size_t i = window.begin; i < window.end; ++i) {
    if (i == left_out || follows(i, waiter)) continue;
    if (i > left_out && !window.is_certain[i - window.begin]) {
      if (is_known_at(signals_[i].access->point, left_out)) continue;
      // No clock tells which of the later signals depend on this one in turn.
      if (relayed_by(i) > left_out) break;
    }
    come.push_back(i);
    value = applied(i, value);
    if (i + 1 >= window.certain_end && passes(value, waiter.condition)) return come;
  }
  return std::nullopt;
}

/// Absent if they do not end the wait.
std::optional<Flag::Acquired> Flag::by_certain_signals(Condition condition,
                                                       const Window& window) const {
  Signals come;
  std::int64_t value = value_after(window.begin);
  for (std::size_t i = window.begin; i < window.end; ++i) {
    if (!window.is_certain[i - window.begin]) continue;
    come.push_back(i);
    value = applied(i, value);
  }
  if (!passes(value, condition)) return std::nullopt;
  return Acquired{given_by(come), Verdict::stale};
}

VectorClock Flag::given_by(const Signals& signals) const {
  VectorClock clock;
  for (const std::size_t signal : signals) {
    if (signals_[signal].change == Change::set) clock = {};
    signals_[signal].gives.add_to(clock);
  }
  return clock;
}

}  // namespace tilewire::cpu::check
