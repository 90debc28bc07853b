#include "sync/wait.h"

#include "support/format.h"

namespace tilewire::sync {

bool has_timed_out(Clock::time_point since, double timeout_seconds) {
  return std::chrono::duration<double>(Clock::now() - since).count() > timeout_seconds;
}

std::string timeout_message(double timeout_seconds, const std::string& awaited) {
  return format("timed out after {:g} s of waiting for {}", timeout_seconds, awaited);
}

std::string describe_pes(const std::vector<int>& pes) {
  return format("{} {}", pes.size() == 1 ? "PE" : "PEs", join(pes));
}

std::string deadlock_message(const std::vector<std::string>& conditions) {
  std::string message = "deadlock: every PE waits or has finished";
  std::vector<int> finished;
  for (int pe = 0; pe < std::ssize(conditions); ++pe) {
    if (conditions[pe].empty()) {
      finished.push_back(pe);
    } else {
      message += "\n  " + conditions[pe];
    }
  }
  if (finished.empty()) return message;
  return format("{}\n  {} {} finished", message, describe_pes(finished),
                finished.size() == 1 ? "has" : "have");
}

}  // namespace tilewire::sync
