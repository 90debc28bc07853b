#pragma once

#include <array>
#include <span>
#include <vector>

#include "cpu/checker/ref.h"

namespace tilewire::cpu::check {

/// A stretch of one block's life. Its tick goes up at each release and acquire. A PE numbers its
/// launches from 0, and each copy on the host counts as a launch of one block.
struct Timestamp {
  std::int32_t pe = 0;
  std::uint32_t tick = 1;
  std::int64_t launch = 0;
  std::int64_t block = 0;

  [[nodiscard]] bool shares_block_with(const Timestamp& other) const {
    return pe == other.pe && launch == other.launch && block == other.block;
  }
};

/// A set of timestamps that holds, with each, all that program order and launch order put before
/// it.
///
/// A PE's launches run one after another, so for each PE it is enough to have the first launch not
/// known to be over, and a tick for each block of that one. The ticks lie in a tree that clocks
/// share, so a clock that differs from another in one block takes a few nodes whatever the grid.
class VectorClock {
 public:
  struct Vote {
    const VectorClock* clock;
    std::uint64_t weight;
  };

  [[nodiscard]] bool knows(const Timestamp& timestamp) const;
  [[nodiscard]] bool covers(const VectorClock& other) const;
  /// Whether all the launches of `pe` before `launch` are in it.
  [[nodiscard]] bool knows_before(int pe, std::int64_t launch) const {
    return part(pe).launch >= launch;
  }

  void add(const Timestamp& timestamp);
  void add_launches_before(int pe, std::int64_t launch);
  void join(const VectorClock& other);

  /// The timestamps whose voters weigh more than `slack` together. With no slack that is the union,
  /// and with all but the lightest voter's weight the intersection.
  static VectorClock vote(std::span<const Vote> votes, std::uint64_t slack);

  /// A leaf holds one block's tick. A node of height h spans the first 4^h blocks of its place.
  struct Node : Counted {
    std::uint32_t height = 0;
    std::uint32_t tick = 0;
    /// Of its contents. A review makes trees anew, which must still be told equal without a walk.
    std::uint64_t hash = 0;
    std::array<Ref<const Node>, 4> children;
  };

 private:
  struct Part {
    std::int64_t launch = 0;
    Ref<const Node> ticks;
  };

  [[nodiscard]] const Part& part(std::size_t pe) const;
  Part& grown_part(std::size_t pe);

  std::vector<Part> parts_;  // by PE
};

}  // namespace tilewire::cpu::check
