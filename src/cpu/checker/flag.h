#pragma once

#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "cpu/checker/access.h"

namespace tilewire::cpu::check {

/// What a wait asks of its flag.
struct Condition {
  ir::Compare compare;
  std::int64_t value;
  std::int64_t mask = -1;  // the bits of the flag that are compared
  ir::FlagOrdering ordering = ir::FlagOrdering::wrapping;

  /// As a flag of `width` bytes compares.
  [[nodiscard]] bool is_met_by(std::int64_t seen, int width) const;
  [[nodiscard]] bool is_masked() const { return mask != -1; }
  [[nodiscard]] Condition negated() const;
  bool operator==(const Condition&) const = default;
};

/// The atomic changes of one word since it was last written in any other way.
///
/// A wait acquires a timestamp only if the signals that do not carry it could not have ended the
/// wait, in any order. With `flag += 1` from A and from B, a wait for 2 acquires both. A wait for 1
/// acquires neither, whichever came first, but does acquire what A and B both knew. So it is with
/// `flag |= 1` and `flag |= 2`, and waits for 3 and for anything but 0.
///
/// Weighing every rival signal for every wait would take quadratic time. So a flag has an allowance
/// that grows with its signals, and beyond it a wait acquires the signals that came first in this
/// run. Every reader also acquires the signals that the flag has forgotten. Neither is ever less
/// than the truth: it may miss a race, and invents none.
///
/// In the public members a number of signals counts from the first that the flag ever had, and in
/// the private ones from the first that it remembers.
class Flag : public Counted {
 public:
  enum class Change : std::uint8_t {
    add,
    set,      // it hands on nothing of the signals before it
    combine,  // any other integer atomic that takes effect whatever it finds
    update,   // a compare-and-swap or a float atomic, which counts only in the order of this run
  };

  struct Signal {
    Change change;
    std::int64_t after;    // the flag's value
    std::int64_t operand;  // of a `combine`
    /// It cannot come before this many signals, though `gives` may not say so: its block saw them
    /// by a relaxed read, or it does not release. It continues their release sequence.
    std::size_t relays;
    Ref<Access> access;
    Point gives;  // empty if it is relaxed, and follows no fence
  };

  struct Acquired {
    VectorClock clock;
    Verdict verdict;
  };

  /// `origin` is the serial of the last plain write, or zero.
  Flag(int width, std::int64_t initial, std::uint64_t origin)
      : origin(origin), width_(width), initial_(initial) {}

  /// How many signals it has had, and how many of them it remembers.
  [[nodiscard]] std::size_t total() const { return forgotten_ + size(); }
  [[nodiscard]] std::size_t size() const { return signals_.size(); }
  [[nodiscard]] bool remembers_all_after(std::size_t seen) const { return seen >= forgotten_; }
  [[nodiscard]] std::int64_t value() const { return value_after(size()); }

  /// Whether it has only ever been added to, and never taken from.
  [[nodiscard]] bool counts_up() const { return only_adds_ && rises_; }

  void add(Signal signal);
  /// Keeps of the older signals only what they give together.
  void keep_newest(std::size_t count);

  /// An earlier `signal` call that nothing orders with the newest, where their order decides
  /// whether one of them is lost; null if there is none.
  [[nodiscard]] const Access* rival_of_newest() const;

  /// For a wait that returned after `seen` signals. Later ones count too, unless they follow it.
  Acquired acquired_by_wait(const Point& waiter, Condition condition, std::size_t seen);
  /// For a read-modify-write that came after `seen` signals.
  Acquired acquired_in_order(std::size_t seen);

  /// Forgets all that was worked out from what the signals know, since that has changed.
  void reconsider() { derived_ = {}; }
  void renew_allowance() { derived_.weighed = 0; }

  const std::uint64_t origin;

 private:
  /// A prefix that `point` knew at `revision`. Trusting it after that knowledge has become less
  /// would keep a wait from acquiring those signals again, and so invent a race.
  struct Hint {
    Point point;
    std::size_t count = 0;
    std::uint32_t revision = 0;
  };

  /// "Prefix" is a number of signals, counted from the first.
  struct Derived {
    /// For each signal so far looked at, the prefix that it hands on, itself left out.
    std::vector<std::size_t> prefixes;
    /// For each of those, as in a `Hint`.
    std::vector<std::uint32_t> revisions;
    /// The signals whose prefix is shorter than that of every later one.
    std::vector<std::size_t> laggards;
    /// Prefixes known to be known, by PE and block; block -1 stands for the start of a launch.
    std::map<std::pair<int, std::int64_t>, Hint> hints;
    /// What a reader of the value after `sequence_length` signals acquires.
    VectorClock sequence;
    std::size_t sequence_length = 0;
    /// The sequence as it was at every `kCheckpointInterval` signals.
    std::vector<VectorClock> checkpoints;
    std::size_t weighed = 0;  // signals, out of the allowance
  };

  /// The adds of one block that changed the flag, in their order.
  struct Sender {
    std::vector<std::size_t> signals;
    std::vector<std::uint64_t> sums{0};  // of the steps of the first so many
    bool has_one_sign = true;
    std::size_t relays = 0;  // the most of any
  };

  /// Adds that may or may not have come before a wait, and the value without them.
  struct OpenAdds {
    std::uint64_t value;
    std::vector<std::size_t> signals;
  };

  struct Waiter {
    const Point& point;
    Condition condition;
    std::size_t seen;
  };

  /// The signals from `begin` up to `end` that may have come before a wait, in their order.
  struct Window {
    std::size_t begin;
    std::size_t end;
    std::vector<bool> is_certain;  // for each: whether it must have
    std::size_t certain_end;       // none from here on is
  };
  using Signals = std::vector<std::size_t>;

  [[nodiscard]] std::int64_t wrap(std::uint64_t bits) const;
  [[nodiscard]] std::int64_t difference(std::int64_t a, std::int64_t b) const;
  [[nodiscard]] bool passes(std::int64_t value, Condition condition) const;
  [[nodiscard]] std::int64_t value_after(std::size_t count) const;
  [[nodiscard]] std::int64_t step_of(std::size_t signal) const;
  /// What `signal` would make of `value`.
  [[nodiscard]] std::int64_t applied(std::size_t signal, std::int64_t value) const;
  [[nodiscard]] std::size_t relayed_by(std::size_t signal) const;
  [[nodiscard]] bool follows(std::size_t signal, const Waiter& waiter) const;

  std::size_t prefix_known_at(const Point& point, std::size_t most);
  /// Zero unless it has been worked out, and still holds.
  [[nodiscard]] std::size_t sure_prefix_of(std::size_t signal) const;
  std::size_t end_of_rivals(std::size_t prefix);
  VectorClock sequence(std::size_t count);
  [[nodiscard]] Verdict verdict_on(std::size_t count) const;

  [[nodiscard]] bool is_known_at(const Point& point, std::size_t signal) const;
  [[nodiscard]] bool has_seen(std::size_t signal, const Waiter& waiter) const;
  bool can_afford(std::size_t signals);
  void index_senders();

  Acquired in_order(std::size_t count);
  Acquired by_wait(const Waiter& waiter);
  [[nodiscard]] std::optional<std::size_t> first_to_pass(const Waiter& waiter,
                                                         std::size_t known) const;
  std::optional<Acquired> without_rivals(const Waiter& waiter, std::size_t count);
  std::optional<Acquired> among_senders(const Waiter& waiter, std::size_t known);
  std::optional<Acquired> among_rivals(const Waiter& waiter, std::size_t known);
  Acquired among_series(const Waiter& waiter, std::size_t begin, std::size_t end);
  [[nodiscard]] OpenAdds open_adds(const Waiter& waiter, std::size_t begin, std::size_t end) const;
  [[nodiscard]] std::optional<Acquired> by_adding(Condition condition, const OpenAdds& adds) const;

  std::optional<Acquired> by_leaving_out(const Waiter& waiter, std::size_t begin, std::size_t end);
  [[nodiscard]] Window window_of(const Waiter& waiter, std::size_t begin, std::size_t end) const;
  [[nodiscard]] std::optional<Signals> ending_without(std::size_t left_out, const Waiter& waiter,
                                                      const Window& window) const;
  [[nodiscard]] std::optional<Acquired> by_certain_signals(Condition condition,
                                                           const Window& window) const;
  [[nodiscard]] VectorClock given_by(const Signals& signals) const;

  int width_;
  std::size_t forgotten_ = 0;
  VectorClock given_by_forgotten_;
  std::int64_t initial_;  // before the first signal that it remembers
  std::vector<Signal> signals_;
  bool rises_ = true;  // no signal has lowered it
  bool falls_ = true;  // none has raised it
  bool only_adds_ = true;
  bool all_release_ = true;
  std::optional<std::size_t> last_set_, set_before_last_;
  /// By PE, launch and block. It is filled on demand, up to `indexed_` signals.
  std::map<std::tuple<int, std::int64_t, std::int64_t>, Sender> senders_;
  std::size_t indexed_ = 0;
  Derived derived_;
};

}  // namespace tilewire::cpu::check
