#include "cpu/checker/launch_check.h"

#include <algorithm>

#include "cpu/checker/arguments.h"
#include "cpu/checker/bounds.h"
#include "cpu/checker/reports.h"
#include "cpu/checker/sync_tracker.h"
#include "cpu/schedule/wake_reason.h"
#include "cpu/world_state.h"

namespace tilewire::cpu::check {
namespace {

using ir::OpCode;

/// Keeps a PE until no other can go on, or for two seconds.
class QuiescenceWait final : public sync::WaitCondition {
 public:
  [[nodiscard]] bool is_over() const override {
    return released_ || sync::has_timed_out(since_, 2);
  }
  [[nodiscard]] std::string describe() const override { return ""; }
  void check_deadline() const override {}
  [[nodiscard]] sync::WakePriority priority() const override {
    return priority_of(WakeReason::report);
  }
  void release() const override { released_ = true; }

 private:
  sync::Clock::time_point since_ = sync::Clock::now();
  mutable std::atomic<bool> released_ = false;
};

class LaunchCheck final : public Monitor {
 public:
  LaunchCheck(History& history, const LaunchContext& context, std::shared_ptr<const Code> code,
              std::span<const ir::Argument> arguments)
      : history_(history), context_(context), state_(std::make_unique<State>()) {
    std::vector<NamedArray> arrays = name_arrays(*code, arguments);
    const std::lock_guard lock(history.mutex);
    const Ref<Launch> launch = history.begin_launch(context.pe);
    launch->code = std::move(code);
    launch->grid = context.grid;
    launch->first_transfer = context.blocks();
    launch->in_world = context.world != nullptr;
    launch->arrays = std::move(arrays);
    number_ = history.hosts[context.pe].next_launch;
    state_->private_memory = watch_private_memory(history, *launch);
    state_->launch = Ref<const Launch>(launch.get());
  }

  ~LaunchCheck() override {
    const std::lock_guard lock(history_.mutex);
    state_.reset();
  }

  Outcome visit(const Probe& probe) override {
    try {
      if (probe.site.is_access()) return access(probe);
      return other_step(probe);
    } catch (const Error& error) {
      // What was never written may well have been a PE or an index.
      const std::lock_guard lock(history_.mutex);
      if (unwritten_ && error.kind() != ErrorKind::race) throw Error(*unwritten_);
      throw;
    }
  }

  void finish() override {
    if (unwritten_) {
      // If the write is only late, its PE will find the race, and report both lines.
      if (context_.world != nullptr)
        context_.world->rendezvous.sleep(context_.pe, QuiescenceWait(), {});
      throw Error(*unwritten_);
    }
    const std::lock_guard lock(history_.mutex);
    history_.end_launch(context_.pe, state_->learnt ? state_->learnt : state_->launch->at_start);
    if (context_.world == nullptr) history_.review();
  }

 private:
  /// All that needs the history's lock, even to be destroyed.
  struct State {
    Ref<const Launch> launch;
    WatchedMemory private_memory;
    std::unordered_map<const Block*, Thread> threads;
    /// By the blocks that have ended; null if none has learnt anything.
    Ref<Knowledge> learnt;
  };

  Outcome other_step(const Probe& probe) {
    const Site& site = probe.site;
    if (site.code == OpCode::slice) check_slice(probe);
    if (site.is_predicate()) {
      const std::lock_guard lock(history_.mutex);
      sync_tracker_.apply_predicate(probe, state_->threads[&probe.block]);
    }
    if (site.code == OpCode::next_transfer) change_transfer(probe);
    const bool is_fence = site.code == OpCode::fence || site.code == OpCode::quiet;
    const bool bounds_block = site.code == OpCode::enter_block || site.code == OpCode::yield;
    if (!is_fence && !bounds_block && !site.is_collective()) return probe.proceed();
    if (site.is_collective() && site.code != OpCode::arrive) {
      if (const Outcome outcome = probe.proceed(); outcome != Outcome::next) return outcome;
      const std::lock_guard lock(history_.mutex);
      leave_collective(probe, state_->threads[&probe.block]);
      return Outcome::next;
    }
    {
      const std::lock_guard lock(history_.mutex);
      Thread& thread = state_->threads[&probe.block];
      if (site.code == OpCode::enter_block) start(thread, probe.block.number);
      if (site.code == OpCode::yield) end(thread);
      if (site.code == OpCode::arrive) {
        const ir::Team team = probe.team();
        thread.arrivals.emplace_back(team.id,
                                     history_.arrive(thread.point, team, probe.block.number));
      }
      if (site.code == OpCode::fence) pass_fence(thread);
      if (site.code == OpCode::quiet) {
        thread.quieted = thread.point;
        thread.fenced = {};
      }
      if (!bounds_block) thread.tick();
    }
    return probe.proceed();
  }

  void start(Thread& thread, std::int64_t block) const {
    thread.restart(
        {{.pe = context_.pe, .launch = number_, .block = block}, state_->launch->at_start});
  }

  /// Block 0 runs the transfers here, but on a GPU only flags order them. So each counts as a
  /// block.
  void change_transfer(const Probe& probe) {
    const std::lock_guard lock(history_.mutex);
    Thread& thread = state_->threads[&probe.block];
    end(thread);
    start(thread,
          probe.site.operand_count == 0
              ? probe.block.number
              : state_->launch->first_transfer + probe.block.get<std::int32_t>(probe.operand(0)));
  }

  void pass_fence(Thread& thread) {
    Ordering& ordering = history_.ordering;
    Ref<Knowledge> known = state_->launch->at_start;
    if (thread.quieted.known) known = ordering.learn(known, thread.quieted);
    const Timestamp& now = thread.point.timestamp;
    thread.fenced = {now, ordering.learn(known, {in_lane(now, kProgressLane), known})};
    history_.tidy();
  }

  void end(const Thread& thread) {
    const Ref<Knowledge>& at_start = state_->launch->at_start;
    if (thread.point.known == at_start || context_.world == nullptr) return;
    Ref<Knowledge>& learnt = state_->learnt;
    // Passing the launch first spares the joins all that its own blocks know of each other.
    if (!learnt) learnt = history_.ordering.pass_launch(at_start, context_.pe, number_);
    learnt = history_.ordering.learn(learnt, thread.point);
    history_.tidy();
  }

  void leave_collective(const Probe& probe, Thread& thread) {
    if (probe.site.code != OpCode::await_arrivals) {
      return thread.note({Verdict::collective, &probe.site});
    }
    const std::int32_t team = probe.team().id;
    const auto arrival = std::ranges::find_if(
        thread.arrivals, [team](const auto& one) { return one.first == team; });
    thread.learn(history_.ordering.learn(arrival->second->known, thread.point),
                 {Verdict::acquired, &probe.site});
    thread.arrivals.erase(arrival);
    history_.tidy();
  }

  Outcome access(const Probe& probe) {
    thread_local Footprint footprint;
    footprint.find(probe);
    check_bounds(probe, footprint, *state_->launch);
    if (footprint.runs().empty()) return probe.proceed();

    // An atomic runs under the lock, so that the history has the order that memory has.
    std::unique_lock lock(history_.mutex);
    const std::byte* first = footprint.runs().front().start;
    Watched* watched = find_in(state_->private_memory, first);
    if (watched == nullptr) watched = history_.find_symmetric(first);
    const Site& site = probe.site;
    const AccessKind kind = kind_of(site);
    const bool is_plain = kind == AccessKind::read || kind == AccessKind::write;
    if (watched == nullptr || (is_plain && !watched->region)) {
      lock.unlock();
      return probe.proceed();
    }
    Thread& thread = state_->threads[&probe.block];
    const PendingAccess touch{probe, thread, *watched,
                              thread.access_of(probe, history_, state_->launch),
                              in_own_copy(probe.array(), first) - first};
    check(touch, footprint);
    // Many floats at once are a sum, not flags.
    const bool may_be_flags = !is_float(site.first.dtype) || ir::element_count(site.shape) == 1;
    const bool is_aligned = reinterpret_cast<std::uintptr_t>(first) % probe.width() == 0;
    if (!is_plain && may_be_flags && is_aligned) return sync_tracker_.run(touch, footprint);
    lock.unlock();
    return probe.proceed();
  }

  void check(const PendingAccess& touch, const Footprint& footprint) {
    const Site& site = touch.probe.site;
    const Elements unwritten = history_.touch(touch.watched, footprint.runs(), touch.access,
                                              touch.probe.array().pe, touch.to_own_copy);
    history_.tidy();
    if (unwritten.ranges.empty() || unwritten_) return;
    if (!needs_old_value(site)) return;
    unwritten_ = unwritten_report(*touch.access, unwritten);
    // With a flag in an unknown state, the launch may never come to its end.
    if (site.reads_flag()) throw Error(*unwritten_);
  }

  static bool needs_old_value(const Site& site) {
    if (site.code == OpCode::store) return false;
    return site.result_is_used ||
           site.attributes.get<ir::Combine>(ir::Attr::combine) != ir::Combine::set;
  }

  History& history_;
  const LaunchContext& context_;
  std::int64_t number_ = 0;
  std::unique_ptr<State> state_;
  SyncTracker sync_tracker_{history_};
  std::optional<Error> unwritten_;
};

}  // namespace

std::unique_ptr<Monitor> make_launch_check(History& history, const LaunchContext& launch,
                                           std::shared_ptr<const Code> code,
                                           std::span<const ir::Argument> arguments) {
  return std::make_unique<LaunchCheck>(history, launch, std::move(code), arguments);
}

}  // namespace tilewire::cpu::check
