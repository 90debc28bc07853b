#include "cpu/monitors/tracer.h"

#include <thread>

#include "cpu/monitors/footprint.h"
#include "trace/host_wait.h"

namespace tilewire::cpu {
namespace {

using ir::OpCode;
using trace::Activity;
using trace::Span;

constexpr std::size_t kSpansInBatch = 4096;

/// One thread's part of the timeline.
class Track {
 public:
  Track(const trace::Recording& recording, int number) : recording_(recording), number_(number) {}
  Track(const Track&) = delete;

  /// A launch that fails shows the wait that it was left in.
  ~Track() {
    if (unfinished_wait_) {
      unfinished_wait_->begin = marked_;
      unfinished_wait_->end = trace::now();
      spans_.push_back(*unfinished_wait_);
    }
    recording_.recorder->add(spans_);
  }

  void forget_wait() { unfinished_wait_.reset(); }

  /// `waiting_since` belongs to the block, which may go on on another thread.
  Outcome visit(const Probe& probe, std::int64_t& waiting_since) {
    const Site& site = probe.site;
    const Block& block = probe.block;
    if (site.code == OpCode::enter_block) marked_ = trace::now();
    if (site.code == OpCode::yield) end_compute(block);
    if (site.code == OpCode::loop) return repeat(probe);
    if (site.awaits_flag() || (site.is_collective() && site.code != OpCode::arrive)) {
      return wait(probe, waiting_since);
    }
    const bool is_remote = site.is_access() && probe.array().pe != block.launch->pe;
    if (site.code == OpCode::signal) return communicate(probe, Activity::signal);
    if (may_be_signal(probe)) return communicate(probe, Activity::signal);
    if (site.code == OpCode::arrive) return arrive(probe);
    if (site.code == OpCode::test) return test(probe);
    if (is_remote && !(site.is_atomic() && site.result_is_used)) {
      return communicate(probe, site.writes() ? Activity::put : Activity::get);
    }
    const bool names_work = site.code == OpCode::mma || (site.is_access() && !site.is_atomic());
    if (names_work && (work_ == nullptr || work_->code != OpCode::mma)) work_ = &site;
    return probe.proceed();
  }

 private:
  /// An atomic add or exchange, or an ordered store, of one integer in symmetric memory. One whose
  /// result is used is more likely a poll or a ticket.
  static bool may_be_signal(const Probe& probe) {
    const Site& site = probe.site;
    if (!site.is_access() || !site.is_atomic() || !site.writes() || site.result_is_used ||
        ir::element_count(site.shape) != 1 || !is_integer(site.first.dtype) ||
        probe.array().symmetric == nullptr) {
      return false;
    }
    const auto combine = site.attributes.get<ir::Combine>(ir::Attr::combine);
    return site.code == OpCode::store ||
           (site.code == OpCode::atomic &&
            (combine == ir::Combine::add || combine == ir::Combine::set));
  }

  Span span_for(Activity activity, const Block& block, const Site& site, std::int32_t parameter) {
    const auto [entry, is_new] = sources_.try_emplace({&site, activity, parameter});
    if (is_new) {
      entry->second = recording_.recorder->number_of(
          trace::Source::of(activity, block.launch->code->kernel_name, site.code, site.attributes,
                            parameter < 0 ? "" : block.name_of(parameter), site.location));
    }
    return {.source = entry->second,
            .pe = block.launch->pe,
            .worker = number_,
            .launch = recording_.launch,
            .block = block.number};
  }

  /// Ends `span` now. It begins where the last one ended.
  void add(Span span) {
    span.begin = std::exchange(marked_, trace::now());
    span.end = marked_;
    if (span.since == 0) span.since = span.begin;
    if (spans_.size() == kSpansInBatch) recording_.recorder->add(std::exchange(spans_, {}));
    spans_.push_back(span);
  }

  /// Time in which the block touched no memory goes to the span that follows.
  void end_compute(const Block& block) {
    if (work_ != nullptr)
      add(span_for(Activity::compute, block, *std::exchange(work_, nullptr), -1));
  }

  void describe_flag(Span& span, const Probe& probe, const std::byte* flag) const {
    recording_.locate(span, flag);
    span.value = probe.flag_value();
  }

  Outcome communicate(const Probe& probe, Activity activity) {
    end_compute(probe.block);
    Span span = span_for(activity, probe.block, probe.site, probe.array().parameter);
    span.peer = probe.array().pe;
    if (activity == Activity::signal) {
      footprint_.find(probe);
      if (!footprint_.runs().empty()) describe_flag(span, probe, footprint_.runs()[0].start);
    }
    const Outcome outcome = probe.proceed();
    add(span);
    return outcome;
  }

  /// The size tells apart the teams of different worlds whose barriers would not add up.
  static void describe_team(Span& span, const Probe& probe) {
    span.value = probe.team().id;
    span.seen = probe.team().size;
  }

  Outcome arrive(const Probe& probe) {
    end_compute(probe.block);
    Span span = span_for(Activity::signal, probe.block, probe.site, -1);
    describe_team(span, probe);
    const Outcome outcome = probe.proceed();
    add(span);
    return outcome;
  }

  /// One that passes is the end of a wait, if only of a short one.
  Outcome test(const Probe& probe) {
    const Outcome outcome = probe.proceed();
    if (!probe.block.get<bool>(probe.result())) return outcome;
    end_compute(probe.block);
    Span span = span_for(Activity::wait, probe.block, probe.site, probe.array().parameter);
    footprint_.find(probe);
    const std::byte* flag = footprint_.runs()[0].start;
    describe_flag(span, probe, flag);
    span.seen = read_word(flag, probe.width());
    marked_ = std::max(marked_, trace::now() - 1);
    add(span);
    return outcome;
  }

  Outcome wait(const Probe& probe, std::int64_t& since) {
    const Site& site = probe.site;
    end_compute(probe.block);
    if (!probe.block.wait) since = trace::now();
    Span span = span_for(Activity::wait, probe.block, site,
                         site.awaits_flag() ? probe.array().parameter : -1);
    span.since = since;
    const Outcome outcome = probe.proceed();
    if (outcome == Outcome::park) {
      if (!unfinished_wait_) unfinished_wait_ = span;
      return outcome;
    }
    if (site.awaits_flag()) {
      footprint_.find(probe);
      const std::byte* flag =
          site.code == OpCode::wait_any ? probe.chosen_flag() : footprint_.runs()[0].start;
      describe_flag(span, probe, flag);
      span.peer = probe.array().pe;
      span.seen = site.code == OpCode::wait ? probe.block.integer(probe.result(), probe.width())
                                            : read_word(flag, probe.width());
    }
    if (site.code == OpCode::await_arrivals) describe_team(span, probe);
    marked_ = std::max(marked_, since);
    add(span);
    return outcome;
  }

  /// An iteration that has done nothing but poll was a wait.
  Outcome repeat(const Probe& probe) {
    if (work_ != nullptr) {
      end_compute(probe.block);
      return probe.proceed();
    }
    const Span span = span_for(Activity::wait, probe.block, probe.site, -1);
    if (!spans_.empty() && spans_.back().source == span.source && spans_.back().end == marked_) {
      spans_.back().end = marked_ = trace::now();
    } else {
      add(span);
    }
    return probe.proceed();
  }

  const trace::Recording& recording_;
  const int number_;
  std::int64_t marked_ = trace::now();
  /// What names the time since then: its product, or else its last access.
  const Site* work_ = nullptr;
  std::optional<Span> unfinished_wait_;
  std::vector<Span> spans_;
  std::map<std::tuple<const Site*, Activity, std::int32_t>, std::int64_t> sources_;
  Footprint footprint_;
};

class Tracer final : public Monitor {
 public:
  explicit Tracer(const trace::Recording& recording) : recording_(recording) {}

  Outcome visit(const Probe& probe) override {
    std::unique_lock lock(mutex_);
    const int next = static_cast<int>(tracks_.size());
    Track& track = tracks_.try_emplace(std::this_thread::get_id(), recording_, next).first->second;
    std::int64_t& waiting_since = waiting_since_[&probe.block];
    lock.unlock();
    if (probe.block.wait) track.forget_wait();
    return track.visit(probe, waiting_since);
  }

  void finish() override {
    for (auto& [thread, track] : tracks_) track.forget_wait();
  }

 private:
  const trace::Recording& recording_;
  std::mutex mutex_;
  std::map<std::thread::id, Track> tracks_;
  std::unordered_map<const Block*, std::int64_t> waiting_since_;
};

}  // namespace

std::unique_ptr<Monitor> make_tracer(const trace::Recording& recording) {
  trace::HostWait::record_in(recording.recorder);
  return std::make_unique<Tracer>(recording);
}

}  // namespace tilewire::cpu
