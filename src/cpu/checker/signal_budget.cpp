#include "cpu/checker/signal_budget.h"

#include <algorithm>

namespace tilewire::cpu::check {
namespace {

/// Each signal keeps its launch's record, so these take some 15 MB.
constexpr std::size_t kSharedSignals = 1 << 14;
constexpr std::size_t kOwnSignals = 8;

}  // namespace

void SignalBudget::charge(const Ref<Flag>& flag) {
  if (flag->size() <= kOwnSignals) return;
  if (flag->size() == kOwnSignals + 1) large_flags_.push_back(flag);
  ++charged_;
}

bool SignalBudget::is_full() const { return charged_ >= 2 * kSharedSignals; }

void SignalBudget::forget_oldest() {
  std::erase_if(large_flags_, [](const Ref<Flag>& flag) { return flag->references == 1; });
  std::ranges::stable_sort(large_flags_, {}, [](const Ref<Flag>& flag) { return flag->size(); });
  charged_ = 0;
  for (std::size_t left = large_flags_.size(); const Ref<Flag>& flag : large_flags_) {
    flag->keep_newest(kOwnSignals + (kSharedSignals - charged_) / left--);
    charged_ += flag->size() - kOwnSignals;
  }
  std::erase_if(large_flags_, [](const Ref<Flag>& flag) { return flag->size() == kOwnSignals; });
}

void SignalBudget::forget_all() { *this = {}; }

}  // namespace tilewire::cpu::check
