#pragma once

#include "cpu/checker/thread.h"
#include "cpu/checker/words.h"

namespace tilewire::cpu::check {

/// Turns the atomics, signals and waits of a launch into releases and acquires. Its caller holds
/// the history's lock.
class SyncTracker {
 public:
  explicit SyncTracker(History& history) : history_(history) {}

  /// Runs the access, and returns what `Probe::proceed` does.
  Outcome run(const PendingAccess& touch, const Footprint& footprint);

  /// The block learns what a step that `Site::is_predicate` makes of a flag's value, and nothing
  /// else of that value.
  void apply_predicate(const Probe& probe, Thread& thread);

 private:
  void end_wait(const PendingAccess& touch);
  void end_atomic_read(const PendingAccess& touch, const Word& word, bool only_looks);
  void acquire_relaxed_reading(const PendingAccess& touch, const Word& word);
  void await_predicates(Thread& thread, FlagRead flag_read);
  void acquire(Thread& thread, const FlagRead& flag_read, std::optional<Condition> condition);
  /// `operand` is absent unless the access is of one element.
  void release(const PendingAccess& touch, std::optional<std::int64_t> operand);

  History& history_;
  Words words_;
};

}  // namespace tilewire::cpu::check
