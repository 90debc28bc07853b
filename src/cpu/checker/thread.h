#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "cpu/checker/history.h"

namespace tilewire::cpu::check {

/// What a block may infer from a look at a flag.
struct Reading {
  Ref<Flag> flag;  // null if nothing has changed it atomically
  std::size_t seen = 0;
  /// Absent for an atomic that takes the flag as it finds it.
  std::optional<Condition> condition;

  bool operator==(const Reading&) const = default;
};

/// One look of a block at a flag.
struct FlagRead {
  const Site* site;
  Point point;
  const std::byte* address;
  Ref<Flag> flag;
  std::size_t signals;
  std::int64_t value;
  int width;
  /// The latest thing that the block has found out about the value.
  std::optional<Condition> told;
  bool was_tested = false;
  std::uint64_t shifts = 1;  // bit k: the block has shifted the value right by k

  [[nodiscard]] Condition exactly(std::int64_t mask = -1) const {
    return {ir::Compare::eq, value & mask, mask};
  }
};

/// A running block, as the checker sees it.
struct Thread {
  Point point;
  Attempt attempt;
  /// What its latest `quiet` lets a relaxed write release.
  Point quieted;
  /// Its latest `fence`, if that came after the `quiet`. It knows no more than the `quiet` did.
  Point fenced;
  std::vector<Ref<Access>> accesses;  // of this tick
  std::vector<std::pair<std::int32_t, Ref<Barrier>>> arrivals;

  using Readings = std::unordered_map<const std::byte*, Reading>;
  /// The latest of each flag that it has acquired, so that a loop that polls adds nothing while
  /// nothing changes.
  Readings acquired;
  /// The latest relaxed one of each flag that steers it.
  Readings relaxed;
  /// The latest of each access that `Steers::by_comparisons`, the oldest first.
  std::vector<FlagRead> flag_reads;

  /// Becomes a new block, and keeps the memory that is cheap to keep.
  void restart(Point start);
  /// The record of what `probe` is about to do.
  Ref<Access> access_of(const Probe& probe, History& history, const Ref<const Launch>& launch);

  [[nodiscard]] Point given_by_relaxed_write(int to_pe) const {
    return fenced.known ? Point{in_lane(fenced.timestamp, to_pe), fenced.known} : quieted;
  }

  void tick() {
    ++point.timestamp.tick;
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

/// An access that is under way.
struct PendingAccess {
  const Probe& probe;
  Thread& thread;
  Watched& watched;
  Ref<Access> access;
  std::ptrdiff_t to_own_copy;
};

}  // namespace tilewire::cpu::check
