#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <random>
#include <string>
#include <unordered_map>
#include <vector>

#include "cpu/debug_options.h"

namespace tilewire::cpu {

namespace check {
class Checker;
}

/// The times that no PE could go on with the few blocks that it had started.
class Stalls {
 public:
  [[nodiscard]] std::int64_t count() const { return count_; }
  void add() { ++count_; }

  /// Who has written to a flag since the first stall.
  void note_writer(const std::byte* flag, std::string block);
  [[nodiscard]] std::string writer_of(const std::byte* flag) const;

 private:
  std::atomic<std::int64_t> count_ = 0;
  mutable std::mutex mutex_;
  std::unordered_map<const std::byte*, std::string> writers_;
};

/// What the launches of a checked or seeded world share. A launch outside a world has its own.
class DebugState {
 public:
  DebugState(int n_pes, DebugOptions debug);
  ~DebugState();

  /// Null unless the launches are checked.
  [[nodiscard]] check::Checker* checker() const { return checker_.get(); }
  /// Null unless they are seeded. Only the PE's own thread draws from it.
  [[nodiscard]] std::mt19937_64* random(int pe) { return random_.empty() ? nullptr : &random_[pe]; }

  Stalls stalls;

 private:
  std::unique_ptr<check::Checker> checker_;
  std::vector<std::mt19937_64> random_;
};

}  // namespace tilewire::cpu
