#include "cpu/examination.h"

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

Examination::Examination(int n_pes, Scrutiny scrutiny) {
  if (scrutiny.check) checker_ = std::make_unique<check::Checker>(n_pes);
  if (!scrutiny.seed) return;
  std::mt19937_64 seeds(*scrutiny.seed);
  for (int pe = 0; pe < n_pes; ++pe) random_.emplace_back(seeds());
}

Examination::~Examination() = default;

}  // namespace tilewire::cpu
