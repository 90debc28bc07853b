#pragma once

#include <chrono>
#include <compare>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "tilewire/error.h"

/// What every wait of a PE has in common, whether PEs are threads or processes: its deadline, its
/// part in the search for a deadlock, and the words for both.
namespace tilewire::sync {

using Clock = std::chrono::steady_clock;

/// Called on the thread that launched or waits, about every `kInterruptPollInterval` and with no
/// lock held, so that Ctrl-C is seen. Whatever it throws ends the launch or the wait, and reaches
/// the caller. May be empty.
using InterruptPoll = std::function<void()>;
inline constexpr std::chrono::milliseconds kInterruptPollInterval{50};

bool has_timed_out(Clock::time_point since, double timeout_seconds);
std::string timeout_message(double timeout_seconds, const std::string& awaited);

/// Such as "PE 2" or "PEs 1, 2, 5".
std::string describe_pes(const std::vector<int>& pes);

/// `conditions` describes what each PE waits for, and is empty for one that has finished.
std::string deadlock_message(const std::vector<std::string>& conditions);

/// Orders the PEs that sleep of their own accord, and could go on if no other can.
struct WakePriority {
  std::uint8_t level = 0;  // zero: it cannot go on
  std::uint64_t tiebreak = 0;

  auto operator<=>(const WakePriority&) const = default;
};

/// What a sleeping PE waits for. While it sleeps, other threads call these too.
class WaitCondition {
 public:
  virtual ~WaitCondition() = default;
  [[nodiscard]] virtual bool is_over() const = 0;
  /// A sentence that starts with the PE.
  [[nodiscard]] virtual std::string describe() const = 0;
  [[nodiscard]] virtual Location location() const { return nullptr; }
  /// Throws if the wait has lasted too long. Only the sleeper calls it, and may hold the world's
  /// lock.
  virtual void check_deadline() const = 0;

  /// When every PE sleeps, the one with the highest priority is released, which ends its wait. If
  /// none has any, that is a deadlock.
  [[nodiscard]] virtual WakePriority priority() const { return {}; }
  virtual void release() const {}
};

}  // namespace tilewire::sync
