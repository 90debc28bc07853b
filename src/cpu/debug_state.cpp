#include "cpu/debug_state.h"

#include "cpu/checker/checker.h"

namespace tilewire::cpu {

void Stalls::note_writer(const std::byte* flag, std::string block) {
  const std::lock_guard lock(mutex_);
  writers_[flag] = std::move(block);
}

std::string Stalls::writer_of(const std::byte* flag) const {
  const std::lock_guard lock(mutex_);
  const auto found = writers_.find(flag);
  return found != writers_.end() ? found->second : "";
}

DebugState::DebugState(int n_pes, DebugOptions debug) {
  if (debug.check) checker_ = std::make_unique<check::Checker>(n_pes);
  if (!debug.seed) return;
  std::mt19937_64 seeds(*debug.seed);
  for (int pe = 0; pe < n_pes; ++pe) random_.emplace_back(seeds());
}

DebugState::~DebugState() = default;

}  // namespace tilewire::cpu
