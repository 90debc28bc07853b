#include <algorithm>
#include <utility>

#include "cpu/block.h"
#include "cpu/steps/steps.h"
#include "sync/wait.h"

namespace tilewire::cpu {
namespace {

/// An iteration is stuck if its polls saw just what those of the iteration before saw.
struct Watch {
  std::uint64_t observed_before;        // `Block::observed` when the iteration began
  std::uint64_t last_seen;              // what the previous iteration added to it
  std::int64_t iterations;              // since the last spin
  std::int64_t backoff;                 // how many a stuck loop may make before the next
  sync::Clock::time_point stuck_since;  // zero until a stuck loop first spins
  bool is_overdue;
};

// The backoff doubles, so that a long loop that only looks stuck loses little time to other blocks.
constexpr std::int64_t kLeastBackoff = 8;
constexpr std::int64_t kGreatestBackoff = 4096;

void check_deadline(const Block& block, Watch& watch) {
  if (watch.stuck_since == sync::Clock::time_point{}) watch.stuck_since = sync::Clock::now();
  const LaunchContext& launch = *block.launch;
  if (!sync::has_timed_out(watch.stuck_since, launch.timeout_seconds)) return;
  // One more iteration lets a `test` in the loop say what it waits for.
  if (!std::exchange(watch.is_overdue, true)) {
    watch.iterations = watch.backoff;
    return;
  }
  throw Error(
      launch.world != nullptr ? ErrorKind::comm_timeout : ErrorKind::runtime,
      sync::timeout_message(launch.timeout_seconds, "a change in the memory that this loop polls"));
}

}  // namespace

const std::size_t kWatchBytes = sizeof(Watch);

Step constant_step(Outcome outcome) {
  return [outcome](Block&, const Slot*) { return outcome; };
}

Step jump_unless_step() {
  return [](Block& block, const Slot* slots) {
    return block.get<std::uint8_t>(slots[0]) != 0 ? Outcome::next : Outcome::jump;
  };
}

Step enter_count_step(int width) {
  return [width](Block& block, const Slot* slots) {
    const std::int64_t start = block.integer(slots[1], width);
    block.set_integer(slots[0], width, start);
    const std::int64_t stop = block.integer(slots[2], width);
    const std::int64_t step = block.integer(slots[3], width);
    if (step == 0 && start != stop) throw Error(ErrorKind::runtime, "the step of a range is zero");
    return (step > 0 ? start < stop : start > stop) ? Outcome::next : Outcome::jump;
  };
}

Step advance_count_step(int width) {
  return [width](Block& block, const Slot* slots) {
    // Unsigned, so that a stop near the greatest or least value cannot make the counter wrap.
    const auto counter = static_cast<std::uint64_t>(block.integer(slots[0], width));
    const auto stop = static_cast<std::uint64_t>(block.integer(slots[1], width));
    const auto step = static_cast<std::uint64_t>(block.integer(slots[2], width));
    const bool counts_up = static_cast<std::int64_t>(step) > 0;
    if (counts_up ? stop - counter <= step : counter - stop <= -step) return Outcome::next;
    block.set_integer(slots[0], width, static_cast<std::int64_t>(counter + step));
    return Outcome::jump;
  };
}

Step start_watch_step() {
  return [](Block& block, const Slot* slots) {
    block.get<Watch>(slots[0]) = {block.observed, 0, 0, kLeastBackoff, {}, false};
    return Outcome::next;
  };
}

bool is_overdue(const Block& block, Slot watch) { return block.get<Watch>(watch).is_overdue; }

Step watched_step(Step repeat, int repeat_slots, bool endless) {
  return [repeat = std::move(repeat), repeat_slots, endless](Block& block, const Slot* slots) {
    if (repeat(block, slots) == Outcome::next) return Outcome::next;
    auto& watch = block.get<Watch>(slots[repeat_slots]);
    const std::uint64_t seen = block.observed - watch.observed_before;
    const bool stuck = seen == watch.last_seen;
    watch.observed_before = block.observed;
    watch.last_seen = seen;
    if (!stuck) {
      watch.stuck_since = {};
      watch.is_overdue = false;
    }
    // A loop whose polls keep changing may still be waiting, so it too spins in the end.
    if (++watch.iterations < (stuck ? watch.backoff : kGreatestBackoff)) return Outcome::jump;
    watch.iterations = 0;
    watch.backoff = std::min(2 * watch.backoff, kGreatestBackoff);
    if (stuck && endless) check_deadline(block, watch);
    return Outcome::spin;
  };
}

}  // namespace tilewire::cpu
