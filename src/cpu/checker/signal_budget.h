#pragma once

#include <vector>

#include "cpu/checker/flag.h"

namespace tilewire::cpu::check {

/// Bounds the signals that all flags together remember, beyond a few each. The flags that have
/// most give theirs up first, so a histogram does not cost a protocol's flags their history.
class SignalBudget {
 public:
  /// `flag` has just had a signal.
  void charge(const Ref<Flag>& flag);

  [[nodiscard]] bool is_full() const;
  void forget_oldest();
  /// For when no flag is left.
  void forget_all();

 private:
  std::vector<Ref<Flag>> large_flags_;  // those that have more than the few
  std::size_t charged_ = 0;
};

}  // namespace tilewire::cpu::check
