#include "cpu/checker/sync_tracker.h"

#include <algorithm>
#include <bit>

#include "cpu/checker/reports.h"
#include "sync/flag_values.h"

namespace tilewire::cpu::check {
namespace {

using ir::Combine;
using ir::Compare;
using ir::OpCode;

Combine combine_of(const Site& site) { return site.attributes.get<Combine>(ir::Attr::combine); }

Flag::Change change_of(const Site& site) {
  if (site.code == OpCode::store) return Flag::Change::set;
  if (site.code == OpCode::atomic_cas || is_float(site.first.dtype)) return Flag::Change::update;
  if (combine_of(site) == Combine::add) return Flag::Change::add;
  return site.code == OpCode::signal ? Flag::Change::set : Flag::Change::combine;
}

/// Whether it would leave any value as it is, as `atomic_add(flag, 0)` does.
bool is_load_in_effect(const Probe& probe, std::optional<std::int64_t> operand) {
  const Site& site = probe.site;
  if (!site.is_update()) return true;
  if (!operand) return false;
  if (site.code == OpCode::atomic_cas) {
    return operand == probe.block.integer(probe.operand(site.operand_count - 2), probe.width());
  }
  switch (combine_of(site)) {
    case Combine::set:
    case Combine::min: return false;
    case Combine::bit_and: return operand == -1;
    default: return operand == 0;  // a maximum too, for a flag that counts from zero
  }
}

/// The least operand that turns `before` into `after`. It stands for those of a tile, of which
/// several may meet in one word.
std::int64_t operand_between(const Site& site, std::int64_t before, std::int64_t after) {
  switch (combine_of(site)) {
    case Combine::bit_or:
    case Combine::bit_xor: return before ^ after;
    case Combine::bit_and: return ~(before ^ after);
    default: return after;
  }
}

/// Whether it is the first change of a flag after a wait for it, and drops what it finds.
bool takes_lock_blindly(const PendingAccess& touch) {
  const Site& site = touch.probe.site;
  const Site* wait = touch.thread.attempt.site;
  return site.contends && site.is_update() && site.steers == Steers::never && wait != nullptr &&
         !wait->contends;
}

/// A history that a plain write or the host has put an end to is forgotten.
Ref<Flag> flag_of(const PendingAccess& touch, const Word& word, bool create) {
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

FlagRead sight(const PendingAccess& touch, const Word& word) {
  Ref<Flag> flag = flag_of(touch, word, false);
  const std::size_t signals = flag ? flag->total() : 0;
  return {&touch.probe.site, touch.thread.point, word.address,       std::move(flag),
          signals,           word.before,        touch.probe.width()};
}

/// What a relaxed access that steers has seen, by address.
std::vector<std::pair<const std::byte*, Reading>> relaxed_readings(const PendingAccess& touch,
                                                                   std::span<const Word> words,
                                                                   bool only_looks) {
  std::vector<std::pair<const std::byte*, Reading>> readings;
  const Site& site = touch.probe.site;
  if (site.acquires() || site.steers == Steers::never) return readings;
  for (const Word& word : words) {
    const Ref<Flag> flag = flag_of(touch, word, false);
    if (!flag) continue;
    Reading& reading = readings.emplace_back(word.address, Reading{flag, flag->total()}).second;
    if (only_looks) reading.condition = {Compare::eq, word.before};
  }
  return readings;
}

/// How many signals of `flag`, which lies at `address`, the latest of `readings` saw.
std::size_t seen_by(const Thread::Readings& readings, const std::byte* address,
                    const Ref<Flag>& flag) {
  const auto found = readings.find(address);
  return found != readings.end() && found->second.flag == flag ? found->second.seen : 0;
}

/// A kernel's own comparison does not wrap, as a wait's does. One that is made in another width is
/// taken to, which is right for values that are near each other.
Condition comparison_at(const Site& site, std::int64_t bound, const FlagRead& flag_read) {
  using enum ir::FlagOrdering;
  const DType dtype = site.first.dtype;
  const bool is_plain = is_integer(dtype) && byte_width(dtype) == flag_read.width;
  return {.compare = site.attributes.get<Compare>(ir::Attr::compare),
          .value = bound,
          .ordering = !is_plain                  ? wrapping
                      : is_signed_integer(dtype) ? as_signed
                                                 : as_unsigned};
}

/// What the comparison `asked` of `value` tells of a flag read. Absent if it is of another value.
std::optional<Condition> told_by_comparison(const FlagRead& flag_read, std::int64_t value,
                                            Condition asked) {
  if (!flag_read.exactly().is_met_by(value, flag_read.width)) return std::nullopt;
  const Condition told = asked.is_met_by(value, flag_read.width) ? asked : asked.negated();
  if (!flag_read.told || flag_read.told == told) return told;
  // Two bounds on a count say no more together than apart. Any other two facts may.
  const bool are_bounds = told.compare != Compare::ne && flag_read.told->compare != Compare::ne &&
                          !flag_read.told->is_masked();
  return are_bounds && flag_read.flag && flag_read.flag->counts_up() ? told : flag_read.exactly();
}

/// Likewise for `value & mask`, where `value` may have been shifted.
std::optional<Condition> told_by_mask(const FlagRead& flag_read, std::int64_t value,
                                      std::uint64_t mask) {
  std::uint64_t bits = 0;
  for (std::uint64_t shifts = flag_read.shifts; shifts != 0; shifts &= shifts - 1) {
    const int shift = std::countr_zero(shifts);
    const std::uint64_t differences = (flag_read.value >> shift) ^ value;
    if (sync::wrapped(differences << shift, flag_read.width) == 0) bits |= mask << shift;
  }
  if (bits == 0) return std::nullopt;
  if (flag_read.told) bits |= flag_read.told->mask;
  return flag_read.exactly(sync::wrapped(bits, flag_read.width));
}

}  // namespace

Outcome SyncTracker::run(const PendingAccess& touch, const Footprint& footprint) {
  const Probe& probe = touch.probe;
  const Site& site = probe.site;
  words_.clear();
  if (touch.watched.has_listeners) words_.read(footprint, probe.width());
  std::optional<std::int64_t> operand;
  if (site.is_update() && ir::element_count(site.shape) == 1) operand = probe.flag_value();
  const bool only_looks = is_load_in_effect(probe, operand);
  if (const Outcome outcome = probe.proceed(); outcome != Outcome::next) return outcome;

  const bool is_blind = takes_lock_blindly(touch);
  if (site.reads_flag()) {
    end_wait(touch);
  } else if (site.acquires() && site.steers != Steers::never) {
    for (const Word& word : words_.all()) end_atomic_read(touch, word, only_looks);
  } else if (site.acquires() && !touch.thread.relaxed.empty()) {
    for (const Word& word : words_.all()) acquire_relaxed_reading(touch, word);
  } else if (site.result_is_used && !site.acquires()) {
    touch.thread.note({Verdict::relaxed, &site});
  }
  if (is_blind) touch.thread.note({Verdict::unchecked, &site});

  auto relaxed = relaxed_readings(touch, words_.all(), only_looks);
  if (site.writes() && !words_.all().empty()) release(touch, only_looks ? std::nullopt : operand);
  // Only now, since what it writes does not depend on what it reads.
  for (auto& [address, reading] : relaxed) touch.thread.relaxed[address] = std::move(reading);
  return Outcome::next;
}

void SyncTracker::end_wait(const PendingAccess& touch) {
  const Probe& probe = touch.probe;
  const Site& site = probe.site;
  if (site.code == OpCode::test && !probe.block.get<bool>(probe.result())) return;
  Word word = words_.all().front();
  if (site.code == OpCode::wait_any) {
    word.address = probe.chosen_flag();
    word.before = read_word(word.address, probe.width());
  }
  FlagRead flag_read = sight(touch, word);
  // A block that is steered by the value may rely on all that the value says.
  flag_read.told =
      site.steers == Steers::freely
          ? flag_read.exactly()
          : Condition{.compare = site.attributes.get<Compare>(ir::Attr::compare),
                      .value = probe.flag_value(),
                      .ordering = site.attributes.get<ir::FlagOrdering>(ir::Attr::ordering)};
  acquire(touch.thread, flag_read, flag_read.told);
  if (site.steers == Steers::by_comparisons) await_predicates(touch.thread, std::move(flag_read));
}

void SyncTracker::end_atomic_read(const PendingAccess& touch, const Word& word, bool only_looks) {
  FlagRead flag_read = sight(touch, word);
  if (!only_looks) return acquire(touch.thread, flag_read, std::nullopt);
  if (touch.probe.site.steers == Steers::by_comparisons) {
    return await_predicates(touch.thread, std::move(flag_read));
  }
  // A load could have seen its value in any state that has it.
  acquire(touch.thread, flag_read, flag_read.exactly());
}

/// An acquire whose value steers nothing could have found any value that is no older than the last
/// one that the block saw. So the `atomic_xchg` of a test-then-set lock orders nothing, however
/// long after the last holder it comes.
void SyncTracker::acquire_relaxed_reading(const PendingAccess& touch, const Word& word) {
  const auto entry = touch.thread.relaxed.extract(word.address);
  if (entry.empty()) return;
  FlagRead flag_read = sight(touch, word);
  if (flag_read.flag != entry.mapped().flag) return;
  flag_read.signals = entry.mapped().seen;
  acquire(touch.thread, flag_read, entry.mapped().condition);
}

void SyncTracker::await_predicates(Thread& thread, FlagRead flag_read) {
  const auto older = std::ranges::find(thread.flag_reads, flag_read.site, &FlagRead::site);
  if (older != thread.flag_reads.end()) {
    // Its value may yet be compared, and there will be no telling that it is.
    if (!older->was_tested) acquire(thread, *older, older->exactly());
    thread.flag_reads.erase(older);
  }
  thread.flag_reads.push_back(std::move(flag_read));
}

void SyncTracker::apply_predicate(const Probe& probe, Thread& thread) {
  const Site& site = probe.site;
  const std::int64_t value = probe.block.integer(probe.operand(0), probe.width());
  const std::int64_t other = probe.flag_value();
  for (FlagRead& flag_read : thread.flag_reads) {
    if (std::ranges::count(site.readers, flag_read.site->readers.front()) == 0) continue;
    if (site.code == OpCode::shr) {
      flag_read.shifts |= std::uint64_t{1} << (other & (8 * flag_read.width - 1));
      continue;
    }
    const std::optional<Condition> told =
        site.code == OpCode::bit_and
            ? told_by_mask(flag_read, value, other)
            : told_by_comparison(flag_read, value, comparison_at(site, other, flag_read));
    if (!told) continue;
    flag_read.was_tested = true;
    if (std::exchange(flag_read.told, told) != told) acquire(thread, flag_read, told);
  }
}

void SyncTracker::acquire(Thread& thread, const FlagRead& flag_read,
                          std::optional<Condition> condition) {
  const Ref<Flag>& flag = flag_read.flag;
  if (!flag) return thread.note({condition ? Verdict::stale : Verdict::acquired, flag_read.site});
  Reading reading{flag, flag_read.signals, condition};
  Reading& last = thread.acquired[flag_read.address];
  if (last == reading) return;
  last = std::move(reading);
  Ordering& ordering = history_.ordering;
  auto [known, verdict] = ordering.read_flag(flag_read.point, flag, flag_read.signals, condition);
  if (flag_read.point.known != thread.point.known) known = ordering.learn(known, thread.point);
  // That a comparison adds nothing to its wait says nothing of the wait.
  const bool adds_nothing =
      verdict == Verdict::stale && flag_read.was_tested && flag_read.site->code == OpCode::wait;
  thread.learn(std::move(known), adds_nothing ? thread.attempt : Attempt{verdict, flag_read.site});
}

void SyncTracker::release(const PendingAccess& touch, std::optional<std::int64_t> operand) {
  const Probe& probe = touch.probe;
  const Site& site = probe.site;
  Thread& thread = touch.thread;
  const Point gives =
      site.releases() ? thread.point : thread.given_by_relaxed_write(probe.array().pe);
  const Ref<Access> access = thread.access_of(probe, history_, touch.access->launch);
  const Flag::Change change = change_of(site);
  // One that changes nothing might have, had it come first. But a loop may poll with it for ever.
  const bool always_counts = site.code == OpCode::signal ||
                             (change == Flag::Change::combine && operand && !site.result_is_used);
  bool has_given = false;
  for (const Word& word : words_.all()) {
    const std::int64_t after = read_word(word.address, probe.width());
    if (after == word.before && !always_counts) continue;
    const bool is_flag = gives.known || words_.all().size() == 1;
    const Ref<Flag> flag = flag_of(touch, word, is_flag);
    if (!flag) continue;
    const std::size_t relays =
        std::max(seen_by(thread.relaxed, word.address, flag),
                 site.releases() ? 0 : seen_by(thread.acquired, word.address, flag));
    flag->add({change, after, operand.value_or(operand_between(site, word.before, after)), relays,
               access, gives});
    history_.signal_budget.charge(flag);
    has_given = true;
    if (const Access* rival = flag->rival_of_newest()) {
      const std::byte* own = word.address + touch.to_own_copy;
      throw lost_signal_report(*rival, *touch.access,
                               {probe.array().pe, {{own, own + probe.width()}}});
    }
  }
  if (has_given) thread.tick();
}

}  // namespace tilewire::cpu::check
