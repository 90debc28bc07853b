#pragma once

#include <chrono>
#include <compare>
#include <cstdint>
#include <string>
#include <vector>

#include "tilewire/error.h"

/// What every wait of a PE has in common, whether PEs are threads or processes: its deadline, its
/// part in the search for a deadlock, and the words for both.
namespace tilewire::cpu {

using Clock = std::chrono::steady_clock;

inline constexpr std::chrono::milliseconds kInterruptPollInterval{50};

bool has_timed_out(Clock::time_point since, double timeout_seconds);
std::string timeout_message(double timeout_seconds, const std::string& awaited);

/// Such as "PE 2" or "PEs 1, 2, 5".
std::string describe_pes(const std::vector<int>& pes);

/// `conditions` describes what each PE waits for, and is empty for one that has finished.
std::string deadlock_message(const std::vector<std::string>& conditions);

/// What a PE that holds itself back could do if no other can go on. The greatest goes first.
enum class Urgency : std::uint8_t {
  none,
  spin,          // run a loop that polls in vain, towards its deadline
  start_blocks,  // more than the progress rule promises room for
  report,        // an error that another PE might have explained better
  grace,         // give a loop that polls the time to end by itself
  turn,          // it is only waiting for its turn
};

struct Claim {
  Urgency urgency = Urgency::none;
  std::uint64_t lot = 0;  // settles a tie

  auto operator<=>(const Claim&) const = default;
};

/// Why a PE can do nothing. While it sleeps on this, other threads call these too.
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

  /// When every PE sleeps, the one with the greatest claim is released, which makes its condition
  /// over. If none has a claim, that is a deadlock.
  [[nodiscard]] virtual Claim claim() const { return {}; }
  virtual void release() const {}
};

}  // namespace tilewire::cpu
