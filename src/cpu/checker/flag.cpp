#include "cpu/checker/flag.h"

#include <algorithm>

#include "sync/atomics.h"
#include "sync/flag_values.h"

namespace tilewire::cpu::check {

using ir::Compare;

namespace {

constexpr std::size_t kCheckpointInterval = 32;

}  // namespace

bool Condition::is_met_by(std::int64_t seen, int width) const {
  return sync::flag_passes(seen & mask, compare, value, width, ordering);
}

Condition Condition::negated() const {
  using enum Compare;
  constexpr std::array kOpposites{lt, le, gt, ge, ne, eq};
  return {kOpposites.at(static_cast<std::size_t>(compare)), value, mask, ordering};
}

std::int64_t Flag::wrap(std::uint64_t bits) const { return sync::wrapped(bits, width_); }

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

std::int64_t Flag::applied(std::size_t signal, std::int64_t value) const {
  const Signal& sent = signals_[signal];
  if (sent.change == Change::add) return wrap(static_cast<std::uint64_t>(value) + step_of(signal));
  if (sent.change != Change::combine) return sent.after;
  const Site& site = *sent.access->site;
  sync::AtomicAccess access{reinterpret_cast<std::byte*>(&value),
                            static_cast<std::uint64_t>(sent.operand)};
  sync::apply(sync::atomic_of(site.attributes.get<ir::Combine>(ir::Attr::combine)),
              site.first.dtype, {&access, 1});
  return wrap(value);
}

std::size_t Flag::relayed_by(std::size_t signal) const {
  if (signals_[signal].change == Change::update) return signal;
  return std::max(signals_[signal].relays, forgotten_) - forgotten_;
}

/// Whoever knows a signal knows what it gives. A lane tells too little of one that releases.
bool Flag::is_known_at(const Point& point, std::size_t signal) const {
  const Access& access = *signals_[signal].access;
  return access.site->releases() ? point.knows(access.point.timestamp) : access.precedes(point);
}

void Flag::add(Signal signal) {
  if (signal.change == Change::set) set_before_last_ = std::exchange(last_set_, size());
  only_adds_ = only_adds_ && signal.change == Change::add;
  all_release_ = all_release_ && signal.gives.knows(signal.access->point.timestamp);
  // Measured from the first value too, so that a search never meets a wrap.
  rises_ =
      rises_ && difference(signal.after, value()) >= 0 && difference(signal.after, initial_) >= 0;
  falls_ =
      falls_ && difference(value(), signal.after) >= 0 && difference(initial_, signal.after) >= 0;
  signals_.push_back(std::move(signal));
}

void Flag::keep_newest(std::size_t count) {
  if (count >= size()) return;
  const std::size_t old = size() - count;
  initial_ = value_after(old);
  forgotten_ += old;
  std::vector<Signal> signals = std::exchange(signals_, {});
  for (std::size_t i = 0; i < old; ++i) signals[i].gives.add_to(given_by_forgotten_);

  rises_ = falls_ = only_adds_ = all_release_ = true;
  last_set_ = set_before_last_ = std::nullopt;
  senders_.clear();
  indexed_ = 0;
  reconsider();
  for (std::size_t i = old; i < signals.size(); ++i) add(std::move(signals[i]));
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
  const Timestamp& timestamp = point.timestamp;
  // Ticks start at 1, so this is known to whoever knows the launches before.
  const Timestamp launch_start{timestamp.pe, 0, timestamp.launch, 0};
  Hint& of_block = derived_.hints[{timestamp.pe, timestamp.block}];
  Hint& of_launch =
      derived_.hints.try_emplace({timestamp.pe, -1}, Point{launch_start}).first->second;
  std::size_t count = 0;
  if (of_block.revision == of_block.point.revision() && point.knows(of_block.point.timestamp)) {
    count = of_block.count;
  }
  const bool knows_launch_hint = point.knows(of_launch.point.timestamp);
  if (knows_launch_hint) count = std::max(count, of_launch.count);
  if (all_release_ && !last_set_ && derived_.sequence_length > count &&
      point.known->clock.covers(derived_.sequence)) {
    count = derived_.sequence_length;
  }
  // A recent signal that it knows vouches for all that this one knew.
  const std::size_t last = std::min(most, derived_.prefixes.size());
  for (std::size_t back = 1; count + back <= last; back *= 2) {
    const Point& gives = signals_[last - back].gives;
    if (!gives.known || !point.knows(gives.timestamp)) continue;
    count = std::max(count, sure_prefix_of(last - back));
    break;
  }
  count = std::min(count, most);
  for (; count < most && is_known_at(point, count); ++count) {
    const Timestamp& sent = signals_[count].access->point.timestamp;
    const bool was_known_at_start = sent.pe == timestamp.pe && sent.launch < timestamp.launch;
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

Flag::Acquired Flag::in_order(std::size_t count) {
  return {sequence(count), count == 0 ? Verdict::acquired : verdict_on(count)};
}

Flag::Acquired Flag::acquired_in_order(std::size_t seen) {
  Acquired acquired = in_order(std::max(seen, forgotten_) - forgotten_);
  acquired.clock.join(given_by_forgotten_);
  return acquired;
}

Flag::Acquired Flag::acquired_by_wait(const Point& waiter, Condition condition, std::size_t seen) {
  if (!remembers_all_after(seen)) return acquired_in_order(seen);
  Acquired acquired = by_wait({waiter, condition, seen - forgotten_});
  acquired.clock.join(given_by_forgotten_);
  return acquired;
}

}  // namespace tilewire::cpu::check
