#include "cpu/world.h"

#include <algorithm>

#include "cpu/monitors/tracer.h"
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

class World::State::GatheringBlockage final : public WaitCondition {
 public:
  GatheringBlockage(const State& world, int pe, const Gathering& gathering, std::string_view what)
      : world_(world), pe_(pe), gathering_(gathering), what_(what) {}

  [[nodiscard]] bool is_over() const override { return gathering_.absent.empty(); }
  [[nodiscard]] std::string describe() const override {
    return format("PE {} waits for {}", pe_, awaited());
  }
  void check_deadline() const override {
    if (!has_timed_out(since_, world_.timeout_seconds)) return;
    throw Error(ErrorKind::comm_timeout,
                format("PE {}: {}", pe_, timeout_message(world_.timeout_seconds, awaited())));
  }

 private:
  [[nodiscard]] std::string awaited() const {
    return format("{} to reach {}", describe_pes(gathering_.absent), what_);
  }

  const State& world_;
  int pe_;
  const Gathering& gathering_;
  std::string_view what_;
  Clock::time_point since_ = Clock::now();
};

void World::State::sleep(int pe, const WaitCondition& condition, const InterruptPoll& poll) {
  if (peers != nullptr) return peers->sleep(condition, poll);
  Member& member = members_[pe];
  std::unique_lock lock(mutex_);
  // Whoever ends the condition does so before it reads this, so one of us sees the other's write.
  member.condition = &condition;
  try {
    for (auto polled = Clock::now(); !condition.is_over();) {
      throw_if_dead(pe);
      check_for_deadlock(pe);
      if (!excuses_delay()) condition.check_deadline();
      if (debug_state == nullptr || !condition.is_over())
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
    member.condition = nullptr;
    mark_dead(pe, std::current_exception());
    throw;
  }
  member.condition = nullptr;
}

void World::State::wake(int pe) {
  if (peers != nullptr) return peers->wake(pe);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (members_[pe].condition == nullptr) return;
  const std::lock_guard lock(mutex_);
  members_[pe].woken.notify_one();
}

void World::State::check_for_deadlock(int pe) {
  const auto runs = [](const Member& member) { return !member.finished && !member.condition; };
  if (std::ranges::any_of(members_, runs)) return;

  // Nobody runs, so nothing that a condition looks at can change under us.
  for (Member& member : members_) {
    const WaitCondition* condition = member.condition;
    if (condition != nullptr && condition->is_over()) return member.woken.notify_one();
  }
  if (release_one()) return;
  Location location = members_[pe].condition.load()->location();
  std::vector<std::string> conditions;
  for (const Member& member : members_) {
    const WaitCondition* condition = member.condition;
    conditions.push_back(condition != nullptr ? condition->describe() : "");
    if (condition != nullptr && !location) location = condition->location();
  }
  throw Error(ErrorKind::deadlock, deadlock_message(conditions), location);
}

bool World::State::release_one() {
  const auto claim_of = [](const Member& member) {
    const WaitCondition* condition = member.condition;
    return condition != nullptr ? condition->claim() : Claim{};
  };
  Member& first = *std::ranges::max_element(members_, {}, claim_of);
  if (claim_of(first).urgency == Urgency::none) return false;
  first.condition.load()->release();
  first.woken.notify_one();
  return true;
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

std::vector<std::string> World::State::all_gather(int pe, const ir::Team& team,
                                                  std::string_view what, std::string bytes,
                                                  const InterruptPoll& poll) {
  throw_if_dead(pe);
  std::unique_lock lock(mutex_);
  std::shared_ptr<Gathering>& open = open_gatherings_[team.id];
  if (!open) {
    open = std::make_shared<Gathering>();
    open->given.resize(team.size);
    for (int rank = 0; rank < team.size; ++rank) open->absent.push_back(member_of(team, rank));
  }
  const std::shared_ptr<Gathering> gathering = open;
  gathering->given[rank_of(team, pe)] = std::move(bytes);
  std::erase(gathering->absent, pe);
  if (gathering->absent.empty()) {
    open_gatherings_.erase(team.id);
    wake_all();
  } else {
    lock.unlock();
    const HostWait recorded(pe, what);
    sleep(pe, GatheringBlockage(*this, pe, *gathering, what), poll);
  }
  return gathering->given;
}

std::shared_ptr<void> World::State::note_compile() {
  ++compiles_;
  return {nullptr, [this](void*) {
            last_compile_end_ = Clock::now();
            --compiles_;
          }};
}

bool World::State::excuses_delay() const {
  if (compiles_ > 0) return true;
  const Clock::time_point end = last_compile_end_;
  return end != Clock::time_point{} && !has_timed_out(end, timeout_seconds);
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
std::vector<std::string> World::all_gather(int pe, const ir::Team& team, std::string_view what,
                                           std::string bytes, const InterruptPoll& poll) {
  return state_->all_gather(pe, team, what, std::move(bytes), poll);
}
std::shared_ptr<void> World::note_compile() { return state_->note_compile(); }
bool World::is_compiling() const { return state_->is_compiling(); }
bool World::excuses_delay() const { return state_->excuses_delay(); }
DebugState& World::examine(DebugOptions debug) {
  return *(state_->debug_state = std::make_unique<DebugState>(n_pes(), debug));
}
void World::count_traffic(int pe, std::shared_ptr<Traffic> traffic) {
  state_->traffic.at(pe) = std::move(traffic);
}
void World::finish(int pe) noexcept { state_->finish(pe); }
void World::fail(int pe, std::exception_ptr error) noexcept { state_->fail(pe, std::move(error)); }
std::optional<World::Failure> World::failure() const { return state_->failure(); }
void World::throw_if_dead(int pe) const { state_->throw_if_dead(pe); }

}  // namespace tilewire::cpu
