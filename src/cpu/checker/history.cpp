#include "cpu/checker/history.h"

#include <algorithm>

#include "cpu/checker/reports.h"

namespace tilewire::cpu::check {

Watched* find_in(WatchedMemory& memory, const std::byte* address) {
  const auto after = memory.upper_bound(address);
  if (after == memory.begin()) return nullptr;
  Watched& watched = std::prev(after)->second;
  return address < watched.memory.end() ? &watched : nullptr;
}

/// One call of `touch`.
class History::AccessCheck final : public Shadow::Listener {
 public:
  AccessCheck(History& history, Shadow::Region& region, std::span<const Run> runs,
              const Ref<Access>& access, int owner, std::ptrdiff_t to_own_copy)
      : history_(history),
        region_(region),
        runs_(runs),
        access_(access),
        to_own_copy_(to_own_copy),
        unwritten_{owner} {}

  Elements run() {
    region_.touch(runs_, access_, *this);
    return std::move(unwritten_);
  }

 private:
  [[nodiscard]] auto in_own_copy(Run run) const {
    return std::pair<const std::byte*, const std::byte*>{run.start + to_own_copy_,
                                                         run.end() + to_own_copy_};
  }

  void meets(Access& older, Run piece) override {
    const Timestamp& then = older.point.timestamp;
    const Timestamp& now = access_->point.timestamp;
    if (then.pe == now.pe && (then.launch < now.launch || then.block == now.block)) return;
    if (older.last_follower == access_->serial) return;
    if (!older.precedes(access_->point)) report(older);
    older.last_follower = access_->serial;
    if (!history_.ordering.is_open() || history_.settled_->clock.knows(then)) return;
    history_.ordering.rely({Ref(&older), access_, unwritten_.owner, in_own_copy(piece)});
  }

  [[noreturn]] void report(const Access& older) const {
    Elements elements{unwritten_.owner};
    for (const Run& run : runs_) {
      for (const Run& part : region_.find(run, older)) elements.ranges.push_back(in_own_copy(part));
    }
    throw race_report(older, *access_, elements, false);
  }

  /// Whether all the bytes of `word` that no known access has written hold the pattern. One byte
  /// alone would too often match what the host has written.
  [[nodiscard]] bool is_blank(const std::byte* word, Run unwritten) const {
    for (const std::byte* at = word; at < word + sizeof(kBlankWord); ++at) {
      if (at >= region_.memory.end() || *at == blank_byte(at - word)) continue;
      const bool is_inside = at >= unwritten.start && at < unwritten.end();
      if (is_inside || region_.last_write(at) == nullptr) return false;
    }
    return true;
  }

  /// The host may have written it through a view, unseen, so the pattern has the last word.
  void reads_unwritten(Run piece) override {
    if (access_->site == nullptr) return;
    constexpr std::uintptr_t kWord = sizeof(kBlankWord);
    std::byte* word = piece.start - reinterpret_cast<std::uintptr_t>(piece.start) % kWord;
    for (; word < piece.end(); word += kWord) {
      if (!is_blank(word, piece)) continue;
      std::byte* const first = std::max(word, piece.start);
      const auto range = in_own_copy(
          {first, static_cast<std::size_t>(std::min(word + kWord, piece.end()) - first)});
      if (!unwritten_.ranges.empty() && unwritten_.ranges.back().second == range.first) {
        unwritten_.ranges.back().second = range.second;
      } else {
        unwritten_.ranges.push_back(range);
      }
    }
  }

  History& history_;
  Shadow::Region& region_;
  std::span<const Run> runs_;
  const Ref<Access>& access_;
  std::ptrdiff_t to_own_copy_;
  Elements unwritten_;
};

History::History(int n_pes) : hosts(n_pes) {
  for (Host& host : hosts) host.known = settled_;
}

void History::watch(const std::shared_ptr<std::byte>& memory, std::size_t bytes, bool blank) {
  constexpr std::size_t kBytesForEachLook = 4096;
  forget_freed_memory(1 + bytes / kBytesForEachLook);
  const Run run{memory.get(), bytes};
  auto entry = symmetric_.lower_bound(run.start);
  if (entry != symmetric_.begin()) --entry;
  while (entry != symmetric_.end() && entry->first < run.end()) entry = forget_if_freed(entry);
  symmetric_[run.start] = {.memory = run,
                           .owner = memory,
                           .region = std::make_unique<Shadow::Region>(shadow, run, blank),
                           .is_settled = true};
}

Watched* History::find_symmetric(const std::byte* address) {
  Watched* watched = find_in(symmetric_, address);
  return watched != nullptr && !watched->owner.expired() ? watched : nullptr;
}

/// A sweep looks at every array, so it waits until as much other `work` has been done.
void History::forget_freed_memory(std::size_t work) {
  work_since_sweep_ += work;
  if (work_since_sweep_ < symmetric_.size() / 2) return;
  work_since_sweep_ = 0;
  for (auto entry = symmetric_.begin(); entry != symmetric_.end();) entry = forget_if_freed(entry);
}

/// Gives the next entry.
WatchedMemory::iterator History::forget_if_freed(WatchedMemory::iterator entry) {
  if (!entry->second.owner.expired()) return std::next(entry);
  unsettled_.erase(entry->first);
  return symmetric_.erase(entry);
}

Ref<Launch> History::begin_launch(int pe) {
  forget_freed_memory(1);
  Ref<Launch> launch = Ref<Launch>::make(++launches_);
  launch->at_start = hosts[pe].known;
  return launch;
}

void History::end_launch(int pe, const Ref<Knowledge>& known) {
  hosts[pe].known = ordering.pass_launch(known, pe, hosts[pe].next_launch++);
  tidy();
}

Ref<Access> History::make_access(AccessKind kind, Point point, Ref<const Launch> launch) {
  Ref<Access> access = Ref<Access>::make(kind);
  access->point = std::move(point);
  access->launch = std::move(launch);
  access->serial = ++accesses_;
  return access;
}

Elements History::touch(Watched& watched, std::span<const Run> runs, const Ref<Access>& access,
                        int owner, std::ptrdiff_t to_own_copy) {
  if (!watched.region) return {};
  if (std::exchange(watched.is_settled, false)) unsettled_.insert(watched.memory.start);
  return AccessCheck(*this, *watched.region, runs, access, owner, to_own_copy).run();
}

Ref<Barrier> History::arrive(const Point& point, const ir::Team& team, std::int64_t block) {
  const int pe = point.timestamp.pe;
  const auto entry = open_barriers_.try_emplace({team.id, block}).first;
  std::vector<Ref<Barrier>>& queue = entry->second;
  auto place = std::ranges::find_if(
      queue, [pe](const Ref<Barrier>& open) { return std::ranges::count(open->arrived, pe) == 0; });
  if (place == queue.end()) place = queue.insert(place, Ref<Barrier>::make(settled_));
  Ref<Barrier> barrier = *place;
  barrier->known = ordering.learn(barrier->known, point);
  barrier->arrived.push_back(pe);
  if (std::ssize(barrier->arrived) == team.size) queue.erase(place);
  if (queue.empty()) open_barriers_.erase(entry);
  return barrier;
}

void History::review() {
  // Should something come to rely on the steps later, the review after that will go over them.
  if (ordering.is_relied_on()) recheck_conflicts();
}

void History::recheck_conflicts() {
  if (const std::optional<Ordering::OrderedConflict> broken = ordering.review()) {
    throw race_report(*broken->older, *broken->newer, {broken->owner, {broken->range}}, true);
  }
}

void History::tidy() {
  if (!ordering.is_full() && !signal_budget.is_full()) return;
  recheck_conflicts();
  ordering.forget_oldest();
  signal_budget.forget_oldest();
}

void History::settle(const Ref<Knowledge>& known) {
  review();
  ordering.forget_all();
  signal_budget.forget_all();
  for (const std::byte* start : std::exchange(unsettled_, {})) {
    Watched& watched = symmetric_.at(start);
    watched.is_settled = true;
    watched.flags.clear();
    watched.region->forget_postponed();
  }
  settled_ = known;
}

}  // namespace tilewire::cpu::check
