#include "cpu/schedule/serial_scheduler.h"

#include <algorithm>

#include "cpu/monitors/footprint.h"
#include "cpu/schedule/scheduler.h"
#include "cpu/schedule/scheduling.h"
#include "cpu/schedule/wake_reason.h"
#include "cpu/world_state.h"
#include "support/format.h"

namespace tilewire::cpu {
namespace {

using ir::OpCode;

/// A loop whose polls see no change may still end by itself. This many spins, some 100,000
/// iterations, are what it gets for that when nothing else can run.
constexpr int kGraceSpins = 32;
/// Without a seed such a loop also goes on now and then, so that it meets its deadline. Its rests
/// grow, or on a slow machine the PEs would never all rest at once, and no more blocks would start.
constexpr double kFirstRestSeconds = 0.02;
constexpr double kLongestRestSeconds = 1;

bool may_break_progress_rule(const Code& code) {
  // A collective waits only for blocks of its own id, which the rule allows.
  const auto may_wait_for_any = [](const Instruction& instruction) {
    return instruction.site &&
           (instruction.site->awaits_flag() || instruction.site->code == OpCode::loop);
  };
  return !code.cooperative && std::ranges::any_of(code.instructions, may_wait_for_any);
}

/// Where no block contends, every order of the blocks has the same races, and the checker gains
/// more from the one order that shows a wait for a later block.
bool is_checked_in_order(const Code& code, const DebugState& debug_state) {
  const auto contends = [](const Instruction& instruction) {
    return instruction.site && instruction.site->contends;
  };
  return debug_state.checker() != nullptr && may_break_progress_rule(code) &&
         std::ranges::none_of(code.instructions, contends);
}

struct Resident {
  enum class State : std::uint8_t {
    ready,
    parked,
    stuck,  // in a loop that polls memory which does not change
  };

  struct Polled {
    int width;
    std::int64_t value;
  };

  Block block;
  State state = State::ready;
  /// The step at which it yielded, and which it now runs without being asked again.
  bool has_yielded = false;
  /// What it waits for, or has polled since its loop last spun.
  std::unordered_map<const std::byte*, Polled> polled;
  const Site* site = nullptr;  // of the latest such access
  std::int32_t parameter = 0;
  int grace = 0;
  /// The position of the loop that has used up its grace.
  std::optional<std::uint32_t> exhausted_at;
  std::int64_t stalls_before = 0;

  [[nodiscard]] const std::byte* changed_word() const {
    for (const auto& [address, word] : polled) {
      if (read_word(address, word.width) != word.value) return address;
    }
    return nullptr;
  }

  [[nodiscard]] bool can_run() const {
    if (state == State::parked) return block.wait->is_over();
    return state == State::ready || changed_word() != nullptr;
  }
};

class SerialScheduler final : Monitor, sync::WaitCondition {
 public:
  SerialScheduler(LaunchContext launch, std::span<const std::byte> preamble,
                  DebugState& debug_state, const sync::InterruptPoll& poll)
      : launch_(launch),
        preamble_(preamble),
        debug_state_(debug_state),
        poll_(poll),
        random_(debug_state.random(launch.pe)),
        limit_(resident_limit(*launch.code)) {
    monitors_.insert(monitors_.end(), launch.monitors.begin(), launch.monitors.end());
    launch_.monitors = monitors_;
    if (random_ == nullptr) return;
    const bool all_at_once = launch.code->cooperative || one_in(2);
    window_ = all_at_once ? limit_ : std::min(limit_, std::int64_t{2} << draw(6));
    if (is_checked_in_order(*launch.code, debug_state)) window_ = 1;
    block_odds_ = std::uint64_t{1} << draw(5);
    pe_odds_ = std::uint64_t{2} << draw(8);
  }

  void run_to_end() {
    const DefaultFloatEnvironment environment;
    if (random_ != nullptr) yield_to_other_pes();
    while (start_blocks()) {
      if (Resident* resident = choose()) {
        run(*resident);
        if (random_ != nullptr && one_in(pe_odds_)) yield_to_other_pes();
      } else {
        await_work();
      }
    }
  }

 private:
  using State = Resident::State;

  std::uint64_t draw(std::uint64_t count) { return (*random_)() % count; }
  bool one_in(std::uint64_t count) { return draw(count) == 0; }

  /// False once all have ended.
  bool start_blocks() {
    while (started_ < launch_.blocks() && std::ssize(residents_) < window_) {
      if (spare_.empty()) {
        spare_.push_back(std::make_unique<Resident>(Resident{make_block(launch_, preamble_)}));
      }
      Resident& resident = *residents_.emplace_back(std::move(spare_.back()));
      spare_.pop_back();
      become(resident.block, started_++);
      resident.polled.clear();
      resident.exhausted_at.reset();
    }
    return !residents_.empty();
  }

  Resident* choose() {
    if (random_ != nullptr) cursor_ = draw(residents_.size());
    for (std::size_t looks = residents_.size(); looks > 0; --looks) {
      cursor_ = (cursor_ + 1) % residents_.size();
      if (residents_[cursor_]->can_run()) return residents_[cursor_].get();
    }
    return nullptr;
  }

  /// `resident` is the one at the cursor.
  void run(Resident& resident) {
    if (resident.state == State::stuck) note_change(resident);
    if (resident.state == State::parked && is_at_flag(resident)) note_change(resident);
    resident.state = State::ready;
    running_ = &resident;
    const Outcome outcome = run_naming_block(resident.block, fuel_);
    if (outcome == Outcome::end) {
      fuel_ -= launch_.code->cost;
      spare_.push_back(std::exchange(residents_[cursor_], nullptr));
      residents_[cursor_].swap(residents_.back());
      residents_.pop_back();
    } else if (outcome == Outcome::park && !resident.has_yielded) {
      resident.state = State::parked;
      resident.stalls_before = debug_state_.stalls.count();
    } else if (outcome == Outcome::spin && std::exchange(spun_in_endless_loop_, false)) {
      note_spin(resident);
    }
    if (outcome == Outcome::spin) deliver_withheld();
    if (fuel_ < 0) safepoint();
  }

  [[nodiscard]] bool is_at_flag(const Resident& resident) const {
    const Site* site = launch_.code->instructions[resident.block.position].site.get();
    return site != nullptr && site->awaits_flag();
  }

  void note_spin(Resident& resident) {
    if (resident.changed_word() != nullptr) return note_change(resident);
    if (resident.grace > 0 && --resident.grace > 0) return;
    resident.state = State::stuck;
    if (resident.exhausted_at == resident.block.position) return;
    resident.exhausted_at.reset();
    resident.stalls_before = debug_state_.stalls.count();
  }

  /// What the block waited for has come.
  void note_change(Resident& resident) {
    const bool waited = resident.state == State::parked ||
                        (resident.exhausted_at == resident.block.position && resident.grace == 0);
    if (waited && debug_state_.checker() != nullptr &&
        debug_state_.stalls.count() > resident.stalls_before) {
      throw progress_report(resident);
    }
    resident.polled.clear();
    resident.exhausted_at.reset();
    resident.grace = 0;
  }

  [[nodiscard]] Error progress_report(const Resident& resident) const {
    const Block& block = resident.block;
    const Location& line = resident.site->location;
    const std::string writer = debug_state_.stalls.writer_of(resident.changed_word());
    std::string waiter = block.describe();
    waiter.resize(waiter.size() - at_line(block.location()).size());
    return {ErrorKind::race,
            format("a wait on '{}' breaks the progress rule: it ends only if later blocks start "
                   "first, so it hangs on a GPU that has no room for them\n  wait   by {}{}{}\n"
                   "Likely cure: give the blocks that signal lower ids than those that wait, or "
                   "use @ct.kernel(cooperative=True).",
                   block.name_of(resident.parameter), waiter, at_line(line),
                   writer.empty() ? "" : "\n  signal by " + writer),
            line};
  }

  Outcome visit(const Probe& probe) override {
    Resident& resident = *running_;
    const Site& site = probe.site;
    const bool is_shared = site.is_access() || site.is_collective();
    if (random_ != nullptr && is_shared && !std::exchange(resident.has_yielded, false) &&
        !probe.block.wait && one_in(block_odds_)) {
      resident.has_yielded = true;
      return Outcome::park;
    }
    if (site.is_access() && site.is_atomic() && launch_.code->suspends) note_polls(probe);
    if (site.is_access() && site.writes() && debug_state_.stalls.count() > 0) note_writes(probe);
    const Outcome outcome = probe.proceed();
    if (outcome == Outcome::spin) spun_in_endless_loop_ = site.code == OpCode::loop;
    if (outcome == Outcome::next && site.awaits_flag()) resident.polled.clear();
    return outcome;
  }

  template <class Visit>
  void for_each_word(const Probe& probe, Visit visit) {
    footprint_.find(probe);
    footprint_.for_each_element(probe.width(), [&](const std::byte* address) {
      if (reinterpret_cast<std::uintptr_t>(address) % probe.width() == 0) visit(address);
    });
  }

  void note_polls(const Probe& probe) {
    if (!probe.site.result_is_used && !probe.site.awaits_flag()) return;
    Resident& resident = *running_;
    resident.site = &probe.site;
    resident.parameter = probe.array().parameter;
    for_each_word(probe, [&](const std::byte* address) {
      resident.polled.try_emplace(address, probe.width(), read_word(address, probe.width()));
    });
  }

  void note_writes(const Probe& probe) {
    if (debug_state_.checker() == nullptr || !probe.site.is_atomic()) return;
    // A loop that polls with an update is no writer.
    if (running_->exhausted_at) return;
    const std::string writer = probe.block.describe();
    for_each_word(probe,
                  [&](const std::byte* flag) { debug_state_.stalls.note_writer(flag, writer); });
  }

  void safepoint() {
    fuel_ = kFuel;
    if (launch_.world != nullptr) launch_.world->rendezvous.throw_if_dead(launch_.pe);
    if (!poll_ || sync::Clock::now() - polled_ < sync::kInterruptPollInterval) return;
    polled_ = sync::Clock::now();
    poll_();
  }

  /// Whether the world ended the sleep because no PE could go on.
  bool sleep() {
    if (launch_.world == nullptr) return true;
    released_ = false;
    tiebreak_ = random_ != nullptr ? (*random_)() : tiebreak_ - 1;
    asleep_since_ = sync::Clock::now();
    launch_.world->rendezvous.sleep(launch_.pe, *this, poll_);
    return released_;
  }

  void yield_to_other_pes() {
    if (start_blocks() && can_run()) sleep();
  }

  void await_work() {
    const bool is_standstill = sleep();
    const bool was_in_vain = !is_standstill && !can_run();
    rest_seconds_ =
        was_in_vain ? std::min(2 * rest_seconds_, kLongestRestSeconds) : kFirstRestSeconds;
    if (can_run()) return;
    if (is_withholding()) return deliver_withheld();
    const WakeReason reason = is_standstill ? wake_reason() : WakeReason::spin;
    if (reason == WakeReason::start_blocks) {
      debug_state_.stalls.add();
      window_ = std::min(2 * window_, limit_);
      return;
    }
    for (const auto& resident : residents_) {
      if (resident->state != State::stuck) continue;
      if (reason == WakeReason::grace) {
        if (resident->exhausted_at) continue;
        resident->grace = kGraceSpins;
        resident->exhausted_at = resident->block.position;
      }
      resident->state = State::ready;
    }
  }

  [[nodiscard]] bool is_withholding() const {
    return std::ranges::any_of(monitors_, &Monitor::withholds);
  }
  void deliver_withheld() {
    for (Monitor* monitor : monitors_) {
      if (monitor->withholds()) monitor->deliver();
    }
  }

  template <class Test>
  [[nodiscard]] bool any_resident(Test test) const {
    return std::ranges::any_of(residents_, [&](const auto& resident) { return test(*resident); });
  }
  [[nodiscard]] bool can_run() const { return any_resident(std::mem_fn(&Resident::can_run)); }
  [[nodiscard]] bool has_stuck() const {
    return any_resident([](const Resident& one) { return one.state == State::stuck; });
  }

  [[nodiscard]] WakeReason wake_reason() const {
    const auto deserves_grace = [](const Resident& one) {
      return one.state == State::stuck && !one.exhausted_at;
    };
    if (can_run() || is_withholding()) return WakeReason::runnable;
    if (any_resident(deserves_grace)) return WakeReason::grace;
    if (started_ < launch_.blocks() && window_ < limit_) return WakeReason::start_blocks;
    return has_stuck() ? WakeReason::spin : WakeReason::none;
  }

  [[nodiscard]] sync::WakePriority priority() const override {
    // A withheld write loses most ties, so that it is late, and yet does not wait for a PE that
    // never rests.
    const bool only_withholds = is_withholding() && !can_run();
    return priority_of(wake_reason(), only_withholds ? tiebreak_ / 8 : tiebreak_);
  }

  void release() const override { released_ = true; }

  /// With a seed, a PE that could go on still waits to be chosen: but not for ever, since another
  /// may be waiting for it in some way that the world cannot see.
  [[nodiscard]] bool is_over() const override {
    if (released_) return true;
    if (random_ != nullptr) {
      return sync::has_timed_out(asleep_since_, launch_.timeout_seconds) &&
             (can_run() || has_stuck() || is_withholding());
    }
    return can_run() || (has_stuck() && sync::has_timed_out(asleep_since_, rest_seconds_));
  }

  /// With no reason to wake, all are parked.
  [[nodiscard]] const Block& lowest() const {
    const auto number = [](const auto& resident) { return resident->block.number; };
    return (*std::ranges::min_element(residents_, {}, number))->block;
  }
  [[nodiscard]] std::string describe() const override {
    return describe_parked(lowest(), residents_.size(), started_);
  }
  [[nodiscard]] Location location() const override { return lowest().location(); }

  void check_deadline() const override {
    if (!sync::has_timed_out(asleep_since_, launch_.timeout_seconds)) return;
    for (const auto& resident : residents_) {
      if (resident->state == State::parked) check_wait(resident->block);
    }
  }

  LaunchContext launch_;
  const std::span<const std::byte> preamble_;
  DebugState& debug_state_;
  const sync::InterruptPoll& poll_;
  std::mt19937_64* const random_;
  const std::int64_t limit_;
  std::vector<Monitor*> monitors_{this};
  std::int64_t window_ = 1;  // how many blocks may have started and not ended
  std::uint64_t block_odds_ = 1;
  std::uint64_t pe_odds_ = 1;

  std::int64_t started_ = 0;
  std::vector<std::unique_ptr<Resident>> residents_;
  std::vector<std::unique_ptr<Resident>> spare_;
  std::size_t cursor_ = 0;
  Resident* running_ = nullptr;
  bool spun_in_endless_loop_ = false;
  Footprint footprint_;
  std::int64_t fuel_ = kFuel;
  sync::Clock::time_point polled_ = sync::Clock::now();

  sync::Clock::time_point asleep_since_;
  double rest_seconds_ = kFirstRestSeconds;
  std::uint64_t tiebreak_ = 0;
  mutable std::atomic<bool> released_ = false;
};

}  // namespace

bool needs_serial_schedule(const Code& code, DebugState& debug_state) {
  return debug_state.random(0) != nullptr || may_break_progress_rule(code);
}

void run_grid_serially(LaunchContext launch, std::span<const std::byte> preamble,
                       DebugState& debug_state, const sync::InterruptPoll& poll) {
  SerialScheduler(launch, preamble, debug_state, poll).run_to_end();
}

}  // namespace tilewire::cpu
