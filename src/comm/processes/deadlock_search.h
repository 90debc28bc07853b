#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "comm/processes/post.h"
#include "cpu/waiting.h"

namespace tilewire::comm {

/// Finds the moment when every process waits or has finished, and no wait can end.
///
/// A PE that has slept for a while probes the others, and each answers once it has too. If two
/// rounds of answers find every PE in the same sleep, all slept at once between the rounds, so
/// nothing was written since. If as many messages were heard as sent, none is on its way either.
/// Each PE looked at its blockage after that, and found it not over.
class DeadlockSearch {
 public:
  DeadlockSearch(const Job& job, Post& post) : job_(job), post_(post) {}

  /// Takes a `probe` or an `idle` message, on any thread.
  void hear(const Message& message);

  // The rest is for the PE's own thread.

  /// Each sleep, and the wait after the PE has finished, starts with this.
  void fall_asleep();
  /// Answers the probes that have come. `blockage` is null if the PE has finished.
  void answer(const cpu::Blockage* blockage);
  /// Goes on with this PE's own search, and throws if it finds a deadlock.
  void search(const cpu::Blockage& blockage);

 private:
  struct Report {
    std::int64_t sleep;
    Post::Counts counts;
    std::string blockage;  // empty if the PE has finished
  };
  using Reports = std::map<int, Report>;

  /// None if the blockage is over.
  [[nodiscard]] std::optional<Report> report(const cpu::Blockage* blockage) const;
  [[nodiscard]] bool proves_deadlock(const Reports& reports) const;
  [[noreturn]] void throw_deadlock(const Reports& reports, Location location) const;

  const Job& job_;
  Post& post_;
  std::int64_t sleep_ = 0;
  bool has_probed_ = false;
  Reports earlier_;

  std::mutex mutex_;                    // guards all below
  std::map<int, std::int64_t> probes_;  // the round of each PE that awaits an answer
  std::int64_t round_ = 0;
  Reports answers_;
};

}  // namespace tilewire::comm
