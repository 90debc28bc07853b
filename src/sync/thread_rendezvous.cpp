#include <fcntl.h>

#include <algorithm>
#include <condition_variable>
#include <system_error>
#include <unordered_map>

#include "support/format.h"
#include "support/packing.h"
#include "sync/rendezvous.h"
#include "sync/team_ranks.h"
#include "trace/host_wait.h"

namespace tilewire::sync {
namespace {

/// A flag may also be written by a plain store, or by the host, and neither wakes anyone.
constexpr std::chrono::milliseconds kLongestSleep{10};

/// One `all_gather` of a team.
struct AllGather {
  std::vector<std::string> given;  // by rank in the team
  std::vector<int> absent;         // world ranks
};

class AllGatherWait final : public WaitCondition {
 public:
  AllGatherWait(int pe, const AllGather& all_gather, std::string_view what, double timeout_seconds)
      : pe_(pe), all_gather_(all_gather), what_(what), timeout_seconds_(timeout_seconds) {}

  [[nodiscard]] bool is_over() const override { return all_gather_.absent.empty(); }

  [[nodiscard]] std::string describe() const override {
    return format("PE {} waits for {}", pe_, awaited());
  }

  void check_deadline() const override {
    if (!has_timed_out(since_, timeout_seconds_)) return;
    throw Error(ErrorKind::comm_timeout,
                format("PE {}: {}", pe_, timeout_message(timeout_seconds_, awaited())));
  }

 private:
  [[nodiscard]] std::string awaited() const {
    return format("{} to reach {}", describe_pes(all_gather_.absent), what_);
  }

  int pe_;
  const AllGather& all_gather_;
  std::string_view what_;
  double timeout_seconds_;
  Clock::time_point since_ = Clock::now();
};

/// Hosts and kernels sleep under one lock, so that a deadlock between the two is seen too.
class ThreadRendezvous final : public Rendezvous {
 public:
  ThreadRendezvous(int n_pes, double timeout_seconds)
      : Rendezvous(n_pes, timeout_seconds), members_(n_pes) {}

  [[nodiscard]] bool is_local(int /*pe*/) const override { return true; }
  [[nodiscard]] bool is_neighbour(int /*pe*/) const override { return true; }

  std::vector<std::string> all_gather(int pe, const ir::Team& team, std::string_view what,
                                      std::string bytes, const InterruptPoll& poll) override {
    throw_if_dead(pe);
    std::unique_lock lock(mutex_);
    std::shared_ptr<AllGather>& open = open_all_gathers_[team.id];
    if (!open) {
      open = std::make_shared<AllGather>();
      open->given.resize(team.size);
      for (int rank = 0; rank < team.size; ++rank) open->absent.push_back(member_of(team, rank));
    }
    const std::shared_ptr<AllGather> joined = open;
    joined->given[rank_of(team, pe)] = std::move(bytes);
    std::erase(joined->absent, pe);
    if (joined->absent.empty()) {
      open_all_gathers_.erase(team.id);
      wake_all();
    } else {
      lock.unlock();
      const trace::HostWait recorded(pe, what);
      sleep(pe, AllGatherWait(pe, *joined, what, timeout_seconds()), poll);
    }
    return joined->given;
  }

  std::vector<Descriptor> exchange_descriptors(int pe, const ir::Team& team,
                                               const Descriptor& mine) override {
    constexpr std::string_view kWhat = "an exchange of descriptors";
    std::vector<Descriptor> copies;
    int error = 0;
    for (const std::string& given : all_gather(pe, team, kWhat, pack(mine.get()), {})) {
      const int number = unpack<int>(given);
      const bool wanted = number >= 0 && number != mine.get();
      copies.emplace_back(wanted ? fcntl(number, F_DUPFD_CLOEXEC, 0) : -1);
      if (wanted && !copies.back()) error = errno;
    }
    all_gather(pe, team, kWhat, "", {});  // so that none is closed before all have copied it
    if (error == 0) return copies;
    throw Error(ErrorKind::runtime,
                "cannot copy a descriptor: " + std::generic_category().message(error));
  }

  void sleep(int pe, const WaitCondition& condition, const InterruptPoll& poll) override {
    Member& member = members_[pe];
    std::unique_lock lock(mutex_);
    // Whoever ends the wait does so before it reads this, so one of us sees the other's write.
    member.condition = &condition;
    try {
      for (auto polled = Clock::now(); !condition.is_over();) {
        throw_if_dead(pe);
        Member* const next = is_any_running() ? nullptr : &next_to_run(pe);
        if (next != nullptr) next->woken.notify_one();
        if (!compiles().suspends_timeouts()) condition.check_deadline();
        if (next != &member) member.woken.wait_for(lock, kLongestSleep);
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
      // Under the lock, so that of two PEs that time out together only one reports a timeout.
      if (record_failure(pe, std::current_exception())) wake_all();
      throw;
    }
    member.condition = nullptr;
  }

  void wake(int pe) override {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (members_[pe].condition == nullptr) return;
    const std::lock_guard lock(mutex_);
    members_[pe].woken.notify_one();
  }

  void finish(int pe) noexcept override {
    const std::lock_guard lock(mutex_);
    members_[pe].finished = true;
    wake_all();
  }

 private:
  struct Member {
    std::atomic<const WaitCondition*> condition = nullptr;  // null while it runs
    std::condition_variable woken;
    bool finished = false;
  };

  void announce(const Failure& /*failure*/) noexcept override {
    const std::lock_guard lock(mutex_);
    wake_all();
  }

  // The rest needs the lock.

  void wake_all() {
    for (Member& member : members_) member.woken.notify_one();
  }

  [[nodiscard]] bool is_any_running() const {
    return std::ranges::any_of(
        members_, [](const Member& member) { return !member.finished && !member.condition; });
  }

  /// For when nobody runs, so that nothing that a condition looks at can change: a member whose
  /// wait is over, or can be made so. Throws if there is none.
  Member& next_to_run(int pe) {
    for (Member& member : members_) {
      const WaitCondition* condition = member.condition;
      if (condition != nullptr && condition->is_over()) return member;
    }
    const auto priority_of = [](const Member& member) {
      const WaitCondition* condition = member.condition;
      return condition != nullptr ? condition->priority() : WakePriority{};
    };
    Member& first = *std::ranges::max_element(members_, {}, priority_of);
    if (priority_of(first).level == 0) throw_deadlock(pe);
    first.condition.load()->release();
    return first;
  }

  [[noreturn]] void throw_deadlock(int pe) const {
    Location location = members_[pe].condition.load()->location();
    std::vector<std::string> conditions;
    for (const Member& member : members_) {
      const WaitCondition* condition = member.condition;
      conditions.push_back(condition != nullptr ? condition->describe() : "");
      if (condition != nullptr && !location) location = condition->location();
    }
    throw Error(ErrorKind::deadlock, deadlock_message(conditions), location);
  }

  std::mutex mutex_;
  std::vector<Member> members_;
  std::unordered_map<std::int64_t, std::shared_ptr<AllGather>> open_all_gathers_;  // by team
};

}  // namespace

std::unique_ptr<Rendezvous> make_thread_rendezvous(int n_pes, double timeout_seconds) {
  if (n_pes < 1 || n_pes > kMaxPes) {
    throw Error(ErrorKind::argument_value,
                format("n_pes must be from 1 to {}, not {}", kMaxPes, n_pes));
  }
  return std::make_unique<ThreadRendezvous>(n_pes, timeout_seconds);
}

}  // namespace tilewire::sync
