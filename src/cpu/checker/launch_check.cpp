#include "cpu/checker/launch_check.h"

#include <algorithm>

#include "cpu/checker/arguments.h"
#include "cpu/checker/bounds.h"
#include "cpu/checker/reports.h"
#include "cpu/checker/words.h"
#include "cpu/world_state.h"

namespace tilewire::cpu::check {
namespace {

using ir::OpCode;

/// Keeps a PE until no other can go on, or for two seconds.
class Lull final : public Blockage {
 public:
  [[nodiscard]] bool is_over() const override { return released_ || has_timed_out(since_, 2); }
  [[nodiscard]] std::string describe() const override { return ""; }
  void check_deadline() const override {}
  [[nodiscard]] Claim claim() const override { return {Urgency::report}; }
  void release() const override { released_ = true; }

 private:
  Clock::time_point since_ = Clock::now();
  mutable std::atomic<bool> released_ = false;
};

/// One look of a block at a flag.
struct Sighting {
  const Site* site;
  Point point;
  Ref<Flag> flag;  // null if nothing has changed it atomically
  std::size_t signals;
  std::int64_t value;
  int width;
  /// The latest thing that the block has found out about the value.
  std::optional<Condition> told;
  bool was_compared = false;

  [[nodiscard]] Condition exactly() const { return {ir::Compare::eq, value}; }
};

/// A running block, as the checker sees it.
struct Thread {
  Point point;
  Attempt attempt;
  /// What its latest `quiet` lets a relaxed write release.
  Point quieted;
  /// Its latest `fence`, if that came after the `quiet`. It knows no more than the `quiet` did.
  Point fenced;
  /// The value of an atomic may have steered it, and so it may know what an acquire will find.
  bool has_observed = false;
  std::vector<Ref<Access>> accesses;  // of this tick
  std::vector<std::pair<std::int32_t, Ref<Barrier>>> arrivals;

  struct Reading {
    Ref<Flag> flag;
    std::size_t seen;
    std::optional<Condition> condition;
    bool operator==(const Reading&) const = default;
  };
  /// So that a loop that polls adds nothing while nothing changes.
  std::unordered_map<const Flag*, Reading> readings;
  /// The latest of each access that `Steers::by_comparisons`, the oldest first.
  std::vector<Sighting> sightings;

  [[nodiscard]] Point given_by_relaxed_write(int to_pe) const {
    return fenced.known ? Point{in_lane(fenced.moment, to_pe), fenced.known} : quieted;
  }

  void tick() {
    ++point.moment.tick;
    accesses.clear();
  }
  void learn(Ref<Knowledge> known, Attempt how) {
    point.known = std::move(known);
    attempt = how;
    tick();
  }
  void note(Attempt how) {
    if (attempt.verdict != how.verdict) accesses.clear();
    attempt = how;
  }
};

class LaunchCheck final : public Monitor {
 public:
  LaunchCheck(History& history, const LaunchContext& context, std::shared_ptr<const Code> code,
              std::span<const ir::Argument> arguments)
      : history_(history), context_(context), state_(std::make_unique<State>()) {
    std::vector<NamedArray> arrays = name_arrays(*code, arguments);
    const std::lock_guard lock(history.mutex);
    history.forget_freed_memory();
    const Ref<Launch> launch = history.begin_launch(context.pe);
    launch->code = std::move(code);
    launch->grid = context.grid;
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
      if (context_.world != nullptr) context_.world->sleep(context_.pe, Lull(), {});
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

  /// An access that is under way.
  struct Touch {
    const Probe& probe;
    Thread& thread;
    Watched& watched;
    Ref<Access> access;
    std::ptrdiff_t to_own_copy;
  };

  Outcome other_step(const Probe& probe) {
    const Site& site = probe.site;
    if (site.code == OpCode::slice) check_slice(probe);
    if (site.code == OpCode::compare) judge(probe);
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
      if (site.code == OpCode::enter_block) start(thread, probe.block);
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

  void start(Thread& thread, const Block& block) const {
    thread.point = {{.pe = context_.pe, .launch = number_, .block = block.number},
                    state_->launch->at_start};
    thread.attempt = {};
    thread.quieted = thread.fenced = {};
    thread.has_observed = false;
    thread.accesses.clear();
    thread.arrivals.clear();
    thread.sightings.clear();
    if (!thread.readings.empty()) thread.readings = {};
  }

  void pass_fence(Thread& thread) {
    Ordering& ordering = history_.ordering;
    Ref<Knowledge> known = state_->launch->at_start;
    if (thread.quieted.known) known = ordering.learn(known, thread.quieted);
    const Moment& now = thread.point.moment;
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
    if (watched == nullptr) watched = find_in(history_.symmetric, first);
    const Site& site = probe.site;
    const AccessKind kind = kind_of(site);
    const bool is_plain = kind == AccessKind::read || kind == AccessKind::write;
    if (watched == nullptr || (is_plain && !watched->region)) {
      lock.unlock();
      return probe.proceed();
    }
    Thread& thread = state_->threads[&probe.block];
    const Touch touch{probe, thread, *watched, access_of(probe, thread),
                      in_own_copy(probe.array(), first) - first};
    check(touch, footprint);
    // Many floats at once are a sum, not flags.
    const bool may_be_flags = !is_float(site.first.dtype) || ir::element_count(site.shape) == 1;
    const bool is_aligned = reinterpret_cast<std::uintptr_t>(first) % probe.width() == 0;
    if (!is_plain && may_be_flags && is_aligned) return synchronise(touch, footprint);
    lock.unlock();
    return probe.proceed();
  }

  Ref<Access> access_of(const Probe& probe, Thread& thread) {
    const std::int32_t parameter = probe.array().parameter;
    const std::int32_t owner = probe.array().pe;
    for (const Ref<Access>& access : thread.accesses) {
      if (access->site == &probe.site && access->parameter == parameter && access->owner == owner) {
        return access;
      }
    }
    const Ref<Access>& access = thread.accesses.emplace_back(
        history_.make_access(kind_of(probe.site), thread.point, state_->launch));
    access->site = &probe.site;
    access->parameter = parameter;
    access->owner = owner;
    access->attempt = thread.attempt;
    return access;
  }

  void check(const Touch& touch, const Footprint& footprint) {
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

  static Flag::Change change_of(const Site& site) {
    if (site.code == OpCode::store) return Flag::Change::set;
    if (site.code == OpCode::atomic_cas || is_float(site.first.dtype)) return Flag::Change::update;
    const auto combine = site.attributes.get<ir::Combine>(ir::Attr::combine);
    if (combine == ir::Combine::add) return Flag::Change::add;
    return site.code == OpCode::signal ? Flag::Change::set : Flag::Change::update;
  }

  /// Whether it would leave any value as it is, as `atomic_add(flag, 0)` does.
  static bool is_load_in_effect(const Probe& probe) {
    const Site& site = probe.site;
    if (!site.is_update()) return true;
    if (ir::element_count(site.shape) != 1) return false;
    const auto operand = [&](int from_end) {
      return probe.block.integer(probe.operand(site.operand_count - from_end), probe.width());
    };
    if (site.code == OpCode::atomic_cas) return operand(1) == operand(2);
    switch (site.attributes.get<ir::Combine>(ir::Attr::combine)) {
      case ir::Combine::set:
      case ir::Combine::min: return false;
      case ir::Combine::bit_and: return operand(1) == -1;
      default: return operand(1) == 0;  // a maximum too, for a flag that counts from zero
    }
  }

  /// Runs an atomic access, a signal or a wait.
  Outcome synchronise(const Touch& touch, const Footprint& footprint) {
    const Probe& probe = touch.probe;
    const Site& site = probe.site;
    Thread& thread = touch.thread;
    words_.clear();
    if (touch.watched.has_listeners) words_.read(footprint, probe.width());
    const bool only_looks = is_load_in_effect(probe);
    if (const Outcome outcome = probe.proceed(); outcome != Outcome::next) return outcome;

    if (site.reads_flag()) {
      end_wait(touch);
    } else if (site.acquires() && (site.steers != Steers::never || thread.has_observed)) {
      for (const Word& word : words_.all()) end_atomic_read(touch, word, only_looks);
    } else if (site.result_is_used && !site.acquires()) {
      thread.note({Verdict::relaxed, &site});
    }
    thread.has_observed = thread.has_observed || site.steers != Steers::never ||
                          (site.result_is_used && site.reads_flag() && site.code != OpCode::wait);
    if (site.writes() && !words_.all().empty()) release(touch);
    return Outcome::next;
  }

  void end_wait(const Touch& touch) {
    const Probe& probe = touch.probe;
    const Site& site = probe.site;
    if (site.code == OpCode::test && !probe.block.get<bool>(probe.result())) return;
    Word word = words_.all().front();
    if (site.code == OpCode::wait_any) {
      word.address = probe.chosen_flag();
      word.before = read_word(word.address, probe.width());
    }
    Sighting sighting = sight(touch, word);
    // A block that is steered by the value may rely on all that the value says.
    sighting.told =
        site.steers == Steers::freely
            ? sighting.exactly()
            : Condition{site.attributes.get<ir::Compare>(ir::Attr::compare), probe.flag_value()};
    acquire(touch.thread, sighting, sighting.told);
    if (site.steers == Steers::by_comparisons) await_comparisons(touch.thread, std::move(sighting));
  }

  void end_atomic_read(const Touch& touch, const Word& word, bool only_looks) {
    Sighting sighting = sight(touch, word);
    if (!only_looks) return acquire(touch.thread, sighting, std::nullopt);
    if (touch.probe.site.steers == Steers::by_comparisons) {
      return await_comparisons(touch.thread, std::move(sighting));
    }
    // A load could have seen its value in any state that has it.
    acquire(touch.thread, sighting, sighting.exactly());
  }

  static Sighting sight(const Touch& touch, const Word& word) {
    Ref<Flag> flag = flag_of(touch, word, false);
    const std::size_t signals = flag ? flag->size() : 0;
    return {&touch.probe.site, touch.thread.point, std::move(flag),
            signals,           word.before,        touch.probe.width()};
  }

  void await_comparisons(Thread& thread, Sighting sighting) {
    const auto older = std::ranges::find(thread.sightings, sighting.site, &Sighting::site);
    if (older != thread.sightings.end()) {
      // Its value may yet be compared, and there will be no telling that it is.
      if (!older->was_compared) acquire(thread, *older, older->exactly());
      thread.sightings.erase(older);
    }
    thread.sightings.push_back(std::move(sighting));
  }

  /// The block learns how a comparison of a flag's value comes out, and nothing else of the value.
  void judge(const Probe& probe) {
    const std::lock_guard lock(history_.mutex);
    Thread& thread = state_->threads[&probe.block];
    const std::int64_t value = probe.block.integer(probe.operand(0), probe.width());
    const Condition asked{probe.site.attributes.get<ir::Compare>(ir::Attr::compare),
                          probe.flag_value()};
    for (Sighting& sighting : thread.sightings) {
      if (std::ranges::count(probe.site.readers, sighting.site->readers.front()) == 0) continue;
      if (!sighting.exactly().is_met_by(value, sighting.width)) continue;
      Condition told = asked.is_met_by(value, sighting.width) ? asked : asked.negated();
      // Two bounds on a count say no more together than apart. Any other two facts may.
      if (sighting.told && sighting.told != told &&
          (told.compare == ir::Compare::ne || sighting.told->compare == ir::Compare::ne ||
           !sighting.flag || !sighting.flag->counts_up())) {
        told = sighting.exactly();
      }
      sighting.was_compared = true;
      if (std::exchange(sighting.told, told) != told) acquire(thread, sighting, told);
    }
  }

  /// A history that a plain write or the host has put an end to is forgotten.
  static Ref<Flag> flag_of(const Touch& touch, const Word& word, bool create) {
    auto& flags = touch.watched.flags;
    const auto found = flags.find(word.address);
    if (found == flags.end() && !create) return {};
    const Shadow::Region* region = touch.watched.region.get();
    const Access* write = region != nullptr ? region->last_write(word.address) : nullptr;
    const std::uint64_t origin = write != nullptr ? write->serial : 0;
    if (found != flags.end()) {
      const Ref<Flag>& flag = found->second;
      if (flag->origin == origin && flag->value() == word.before) return flag;
      flags.erase(found);
    }
    if (!create) return {};
    return flags[word.address] = Ref(new Flag(touch.probe.width(), word.before, origin));
  }

  void acquire(Thread& thread, const Sighting& sighting, std::optional<Condition> condition) {
    const Ref<Flag>& flag = sighting.flag;
    if (!flag) return thread.note({condition ? Verdict::stale : Verdict::acquired, sighting.site});
    Thread::Reading reading{flag, sighting.signals, condition};
    Thread::Reading& last = thread.readings[flag.get()];
    if (last == reading) return;
    last = std::move(reading);
    Ordering& ordering = history_.ordering;
    auto [known, verdict] = ordering.read_flag(sighting.point, flag, sighting.signals, condition);
    if (sighting.point.known != thread.point.known) known = ordering.learn(known, thread.point);
    // That a comparison adds nothing to its wait says nothing of the wait.
    const bool adds_nothing =
        verdict == Verdict::stale && sighting.was_compared && sighting.site->code == OpCode::wait;
    thread.learn(std::move(known), adds_nothing ? thread.attempt : Attempt{verdict, sighting.site});
  }

  void release(const Touch& touch) {
    const Site& site = touch.probe.site;
    Thread& thread = touch.thread;
    const Point gives =
        site.releases() ? thread.point : thread.given_by_relaxed_write(touch.probe.array().pe);
    const Ref<Access> access = access_of(touch.probe, thread);
    const Flag::Change change = change_of(site);
    bool has_given = false;
    for (const Word& word : words_.all()) {
      const std::int64_t after = read_word(word.address, touch.probe.width());
      // Nobody can tell that it happened, and a loop may do it for ever.
      if (after == word.before && site.code != OpCode::signal) continue;
      const bool is_flag = gives.known || words_.all().size() == 1;
      const Ref<Flag> flag = flag_of(touch, word, is_flag);
      if (!flag) continue;
      flag->add({change, after, access, gives});
      has_given = true;
      if (const Access* rival = flag->rival_of_newest()) {
        const std::byte* own = word.address + touch.to_own_copy;
        throw lost_signal_report(*rival, *touch.access,
                                 {touch.probe.array().pe, {{own, own + touch.probe.width()}}});
      }
    }
    if (has_given) thread.tick();
  }

  History& history_;
  const LaunchContext& context_;
  std::int64_t number_ = 0;
  std::unique_ptr<State> state_;
  Words words_;
  std::optional<Error> unwritten_;
};

}  // namespace

std::unique_ptr<Monitor> make_launch_check(History& history, const LaunchContext& launch,
                                           std::shared_ptr<const Code> code,
                                           std::span<const ir::Argument> arguments) {
  return std::make_unique<LaunchCheck>(history, launch, std::move(code), arguments);
}

}  // namespace tilewire::cpu::check
