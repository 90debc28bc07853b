#include "cpu/world.h"

#include <algorithm>

#include "cpu/world_state.h"
#include "support/format.h"

namespace tilewire::cpu {
namespace {

/// A flag may also be written by a plain store, or by the host, and neither wakes anyone.
constexpr std::chrono::milliseconds kLongestSleep{10};

std::string message_of(const std::exception_ptr& error) {
  try {
    if (error) std::rethrow_exception(error);
  } catch (const Error& known) {
    return format(": {}", known.what());
  } catch (...) {
    // Another library's exception may need a lock, such as Python's, to give its message.
  }
  return "";
}

}  // namespace

bool has_timed_out(Clock::time_point since, double timeout_seconds) {
  return std::chrono::duration<double>(Clock::now() - since).count() > timeout_seconds;
}

std::string timeout_message(double timeout_seconds, const std::string& awaited) {
  return format("timed out after {:g} s of waiting for {}", timeout_seconds, awaited);
}

std::string describe_pes(const std::vector<int>& pes) {
  return format("{} {}", pes.size() == 1 ? "PE" : "PEs", join(pes));
}

class World::State::BarrierBlockage final : public Blockage {
 public:
  BarrierBlockage(const State& world, int pe, std::string_view what)
      : world_(world), pe_(pe), what_(what) {}

  [[nodiscard]] bool is_over() const override {
    return world_.barrier_entries_ >= number() * world_.n_pes;
  }
  [[nodiscard]] std::string describe() const override {
    return format("PE {} waits for {}", pe_, awaited());
  }
  void check_deadline() const override {
    if (!has_timed_out(since_, world_.timeout_seconds)) return;
    throw Error(ErrorKind::comm_timeout,
                format("PE {}: {}", pe_, timeout_message(world_.timeout_seconds, awaited())));
  }

 private:
  [[nodiscard]] std::int64_t number() const { return world_.members_[pe_].barriers_entered; }
  [[nodiscard]] std::string awaited() const {
    std::vector<int> absent;
    for (int pe = 0; pe < world_.n_pes; ++pe) {
      if (world_.members_[pe].barriers_entered < number()) absent.push_back(pe);
    }
    return format("{} to reach {}", describe_pes(absent), what_);
  }

  const State& world_;
  int pe_;
  std::string_view what_;
  Clock::time_point since_ = Clock::now();
};

void World::State::sleep(int pe, const Blockage& blockage, const InterruptPoll& poll) {
  if (peers != nullptr) return peers->sleep(blockage, poll);
  Member& member = members_[pe];
  std::unique_lock lock(mutex_);
  // Whoever ends the blockage does so before it reads this, so one of us sees the other's write.
  member.blockage = &blockage;
  try {
    for (auto polled = Clock::now(); !blockage.is_over();) {
      throw_if_dead(pe);
      check_for_deadlock(pe);
      blockage.check_deadline();
      member.woken.wait_for(lock, kLongestSleep);
      if (poll && Clock::now() - polled >= kInterruptPollInterval) {
        lock.unlock();
        poll();
        lock.lock();
        polled = Clock::now();
      }
    }
  } catch (...) {
    if (!lock) lock.lock();
    member.blockage = nullptr;
    mark_dead(pe, std::current_exception());
    throw;
  }
  member.blockage = nullptr;
}

void World::State::wake(int pe) {
  if (peers != nullptr) return peers->wake(pe);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (members_[pe].blockage == nullptr) return;
  const std::lock_guard lock(mutex_);
  members_[pe].woken.notify_one();
}

void World::State::check_for_deadlock(int pe) {
  const auto runs = [](const Member& member) { return !member.finished && !member.blockage; };
  if (std::ranges::any_of(members_, runs)) return;

  // Nobody runs, so nothing that a blockage looks at can change under us.
  for (Member& member : members_) {
    const Blockage* blockage = member.blockage;
    if (blockage != nullptr && blockage->is_over()) return member.woken.notify_one();
  }
  std::string message = "deadlock: every PE waits or has finished";
  Location location = members_[pe].blockage.load()->location();
  std::vector<int> finished;
  for (int other = 0; other < n_pes; ++other) {
    if (const Blockage* blockage = members_[other].blockage) {
      message += "\n  " + blockage->describe();
      if (!location) location = blockage->location();
    } else {
      finished.push_back(other);
    }
  }
  if (!finished.empty()) {
    message +=
        format("\n  {} {} finished", describe_pes(finished), finished.size() == 1 ? "has" : "have");
  }
  throw Error(ErrorKind::deadlock, message, location);
}

void World::State::wake_all() {
  for (Member& member : members_) member.woken.notify_one();
}

void World::State::mark_dead(int pe, std::exception_ptr error) {
  if (dead_) return;
  failure_ = {pe, std::move(error)};
  dead_ = true;
  wake_all();
}

void World::State::barrier(int pe, std::string_view what, const InterruptPoll& poll) {
  throw_if_dead(pe);
  {
    const std::lock_guard lock(mutex_);
    ++members_[pe].barriers_entered;
    if (++barrier_entries_ % n_pes == 0) return wake_all();
  }
  sleep(pe, BarrierBlockage(*this, pe, what), poll);
}

void World::State::finish(int pe) {
  const std::lock_guard lock(mutex_);
  members_[pe].finished = true;
  wake_all();
}

void World::State::fail(int pe, std::exception_ptr error) {
  std::unique_lock lock(mutex_);
  if (dead_) return;
  mark_dead(pe, error);
  lock.unlock();
  if (peers != nullptr) peers->announce(failure_);
}

std::optional<World::Failure> World::State::failure() const {
  return dead_ ? std::optional(failure_) : std::nullopt;
}

void World::State::throw_if_dead(int pe) const {
  if (!dead_) return;
  if (failure_.pe == pe && failure_.error) std::rethrow_exception(failure_.error);
  const std::string cause =
      failure_.pe < 0 ? "the run was stopped" : format("PE {} failed", failure_.pe);
  throw Error(ErrorKind::peer_failed,
              format("PE {} stops because {}{}", pe, cause, message_of(failure_.error)));
}

World::World(int n_pes, double timeout_seconds)
    : state_(std::make_unique<State>(n_pes, timeout_seconds)) {}
World::~World() = default;

int World::n_pes() const { return state_->n_pes; }
double World::timeout_seconds() const { return state_->timeout_seconds; }
void World::barrier(int pe, std::string_view what, const InterruptPoll& poll) {
  state_->barrier(pe, what, poll);
}
void World::finish(int pe) noexcept { state_->finish(pe); }
void World::fail(int pe, std::exception_ptr error) noexcept { state_->fail(pe, std::move(error)); }
std::optional<World::Failure> World::failure() const { return state_->failure(); }
void World::throw_if_dead(int pe) const { state_->throw_if_dead(pe); }

}  // namespace tilewire::cpu
