#pragma once

#include <deque>
#include <optional>

#include "cpu/checker/flag.h"

namespace tilewire::cpu::check {

/// Makes all knowledge, and remembers how.
///
/// A wait may have returned before a signal that could have ended it just as well. It then never
/// acquired what it seemed to, and nor did those who came after it. So this keeps each step, and
/// each pair of accesses whose order rests on such steps, and `review` goes over them again.
class Ordering {
 public:
  /// Two accesses that conflict, and that only synchronisation orders.
  struct OrderedConflict {
    Ref<Access> older;
    Ref<Access> newer;
    int owner;
    std::pair<const std::byte*, const std::byte*> range;  // in the copy of `newer`'s PE
  };

  struct Reading {
    Ref<Knowledge> known;
    Verdict verdict;
  };

  /// Each gives what is known after the step.
  Ref<Knowledge> learn(const Ref<Knowledge>& before, const Point& source);
  Ref<Knowledge> pass_launch(const Ref<Knowledge>& before, int pe, std::int64_t launch);
  /// The reader came after `seen` signals. Without a condition, it is an atomic that takes the flag
  /// as it finds it.
  Reading read_flag(const Point& reader, const Ref<Flag>& flag, std::size_t seen,
                    std::optional<Condition> condition);

  /// Whether any knowledge may yet become less.
  [[nodiscard]] bool is_open() const { return !steps_.empty(); }
  [[nodiscard]] bool is_relied_on() const { return !conflicts_.empty(); }
  void rely(OrderedConflict conflict) { conflicts_.push_back(std::move(conflict)); }

  /// Takes the signals so far into account, and gives the first conflict that is no longer ordered.
  std::optional<OrderedConflict> review();

  /// Whether it is time to `review` and to `forget_oldest`, which bounds the memory.
  [[nodiscard]] bool is_full() const;
  void forget_oldest();
  /// For when all that is yet to happen comes after all that has.
  void forget_all();

 private:
  struct Step {
    Ref<Knowledge> result;
    Point before;
    Point source;
    /// If it is set, the launch of `before.timestamp` is over.
    bool passes_launch = false;
    Ref<Flag> flag;
    std::optional<Condition> condition;
    std::size_t seen = 0;        // of the flag's signals, by the reader
    std::size_t considered = 0;  // of the flag's signals, for `result`
  };

  Reading take(Step step);
  static Flag::Acquired outcome_of(Step& step);
  bool replay(bool everything);

  std::deque<Step> steps_;
  std::deque<OrderedConflict> conflicts_;
};

}  // namespace tilewire::cpu::check
