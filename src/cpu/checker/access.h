#pragma once

#include <memory>
#include <string>
#include <vector>

#include "cpu/checker/vector_clock.h"
#include "cpu/monitors/monitor.h"
#include "sync/rendezvous.h"

namespace tilewire::cpu::check {

/// What a block's latest attempt to synchronise came to. It only chooses the advice in a report.
enum class Verdict : std::uint8_t {
  none,        // it has made none
  acquired,    // it acquired every signal that could have ended its wait
  stale,       // the flag's old value was enough
  ambiguous,   // different signals could have ended the wait
  relaxed,     // one of the two ends gives no order
  unchecked,   // it waited for a lock, and took it without a look at what it found
  collective,  // it took part in a collective that orders no memory
};

struct Attempt {
  Verdict verdict = Verdict::none;
  const Site* site = nullptr;
};

/// What a block has learnt of others. A signal that comes late can make it less.
struct Knowledge : Counted {
  VectorClock clock;
  std::uint32_t revision = 0;  // how often it has become less
};

/// A `fence` hands on only a block's writes to one PE. So in a clock those are a block of their
/// own, a lane, with the block's ticks and a number that no grid reaches.
inline Timestamp in_lane(Timestamp timestamp, int pe) {
  timestamp.block = (std::int64_t{1} << 40) + (timestamp.block << 7) + pe;
  return timestamp;
}

/// The lane that holds no write, and only says that the block has come so far.
inline constexpr int kProgressLane = sync::kMaxPes;
static_assert(kProgressLane < 1 << 7);

/// A timestamp, with all that happens before it. Empty without `known`.
struct Point {
  Timestamp timestamp;
  Ref<Knowledge> known;

  [[nodiscard]] bool knows(const Timestamp& other) const {
    if (!known) return false;
    return timestamp.shares_block_with(other) ? other.tick <= timestamp.tick
                                              : known->clock.knows(other);
  }

  [[nodiscard]] std::uint32_t revision() const { return known ? known->revision : 0; }

  void add_to(VectorClock& clock) const {
    if (!known) return;
    clock.join(known->clock);
    clock.add(timestamp);
  }
};

/// An array as a launch was given it, for naming its elements.
struct NamedArray {
  std::int32_t parameter;
  std::string name;
  const std::byte* data;
  int width;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
  /// Its lowest byte, and one past its highest.
  const std::byte* low;
  const std::byte* high;
};

/// A launch, or a copy on the host. It lasts as long as any of its accesses is remembered.
struct Launch : Counted {
  std::uint32_t serial = 0;          // unique in the world
  std::shared_ptr<const Code> code;  // null on the host
  ir::Grid grid{1, 1, 1};
  /// The transfers are numbered as further blocks, from this on.
  std::int64_t first_transfer = 1;
  bool in_world = true;
  std::vector<NamedArray> arrays;
  Ref<Knowledge> at_start;
  Location host_line;
};

/// Atomics of block scope count as plain accesses, which is what they are to other blocks.
enum class AccessKind : std::uint8_t { read, atomic_read, atomic_write, write };

/// All that one line of a block does to one array between two synchronisations.
struct Access : Counted {
  AccessKind kind;
  /// It wrote over what an earlier kernel or block of its PE had written.
  bool refills = false;
  std::int32_t parameter = 0;
  Point point;
  Ref<const Launch> launch;
  const Site* site = nullptr;  // null on the host
  std::uint64_t serial = 0;    // unique in the world, and never zero
  Attempt attempt;
  /// The serial of the last access that was found to rely on coming after this one.
  std::uint64_t last_follower = 0;
  /// The PE whose copy it touches.
  std::int32_t owner = 0;

  [[nodiscard]] bool writes() const {
    return kind == AccessKind::write || kind == AccessKind::atomic_write;
  }

  [[nodiscard]] bool precedes(const Point& later) const {
    return later.knows(point.timestamp) ||
           (writes() && later.knows(in_lane(point.timestamp, owner)));
  }
};

/// Elements that an access touched, by their addresses in its own PE's copy.
struct Elements {
  int owner;
  std::vector<std::pair<const std::byte*, const std::byte*>> ranges;  // half open
};

}  // namespace tilewire::cpu::check
