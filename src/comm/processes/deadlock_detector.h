#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "comm/processes/endpoint.h"
#include "sync/wait.h"

namespace tilewire::comm {

/// Finds the moment when every process waits or has finished, and no wait can end.
///
/// A PE that has slept for a while probes the others, and each answers once it has too. If two
/// rounds of answers find every PE in the same sleep, all slept at once between the rounds, so
/// nothing was written since. If as many messages were received as sent, none is on its way either.
/// Each PE looked at its condition after that, and found it not over.
class DeadlockDetector {
 public:
  DeadlockDetector(const Job& job, Endpoint& endpoint) : job_(job), endpoint_(endpoint) {}

  /// Takes a `probe` or an `idle` message, on any thread.
  void on_message(const Message& message);

  // The rest is for the thread that holds the PE.

  /// Each sleep, and the wait after the PE has finished, starts with this.
  void fall_asleep();
  /// Answers the probes that have come. `condition` is null if the PE has finished.
  void answer(const sync::WaitCondition* condition);
  /// Goes on with this PE's own search, and throws if it finds a deadlock.
  void search(const sync::WaitCondition& condition);

 private:
  struct Report {
    std::int64_t sleep;
    Endpoint::Counts counts;
    std::string condition;  // empty if the PE has finished
  };
  using Reports = std::map<int, Report>;

  /// None if the condition is over.
  [[nodiscard]] std::optional<Report> report(const sync::WaitCondition* condition) const;
  [[nodiscard]] bool proves_deadlock(const Reports& reports) const;
  [[noreturn]] void throw_deadlock(const Reports& reports, Location location) const;

  const Job& job_;
  Endpoint& endpoint_;
  std::int64_t sleep_ = 0;
  bool has_probed_ = false;
  Reports earlier_;

  std::mutex mutex_;                    // guards all below
  std::map<int, std::int64_t> probes_;  // the round of each PE that awaits an answer
  std::int64_t round_ = 0;
  Reports answers_;
};

}  // namespace tilewire::comm
