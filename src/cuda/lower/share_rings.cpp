#include <algorithm>
#include <optional>
#include <span>

#include "cuda/lower/passes.h"
#include "passes/flow.h"

// A ring is a queue that both roles walk in program order. So it can carry one loop's tiles and
// then another's, as long as the first has released every stage before the second acquires one.
namespace tilewire::cuda {
namespace {

using namespace ir;

/// From a ring's first use to its last, in program order.
struct LiveRange {
  Op* ring;
  int begin;
  int end;
};

class RingSharing {
 public:
  explicit RingSharing(Kernel& kernel)
      : body_(*kernel.body), uses_(passes::find_uses(body_)), order_(body_) {}

  void run() {
    std::vector<LiveRange> ranges;
    for (const auto& op : body_.ops) {
      if (op->code != OpCode::ring || mixes_copies(*op)) continue;
      if (const std::optional<LiveRange> range = live_range(*op)) ranges.push_back(*range);
    }
    // The largest stages choose first, so that a ring's stages need not grow.
    std::ranges::stable_sort(ranges, std::greater{},
                             [](const LiveRange& x) { return x.ring->attrs.get(Attr::bytes); });
    std::vector<std::vector<LiveRange>> groups;
    for (const LiveRange& range : ranges) {
      // The last that is free has the smallest stages.
      const auto free = std::find_if(groups.rbegin(), groups.rend(),
                                     [&](const auto& group) { return can_join(range, group); });
      (free != groups.rend() ? *free : groups.emplace_back()).push_back(range);
    }
    for (const auto& group : groups) {
      for (const LiveRange& later : std::span(group).subspan(1)) merge(*later.ring, *group[0].ring);
    }
  }

 private:
  /// Threads read what `cp.async` brought with no proxy fence, so TMA must not refill those bytes.
  bool mixes_copies(const Op& ring) {
    const auto& users = uses_[ring.result()];
    return std::ranges::count(users, OpCode::tma_load, &Op::code) > 0 &&
           ring.attrs.get(Attr::arrivals) > 1;
  }

  /// A ring lives through the whole loop that fills it: its stages cross the back edge. One that no
  /// loop fills has nothing to gain from more stages, and no range.
  std::optional<LiveRange> live_range(Op& ring) {
    const auto& users = uses_[ring.result()];
    // Of a rotated loop's two fills, the later is the one inside.
    const auto fill =
        std::ranges::find(users.rbegin(), users.rend(), OpCode::ring_reserve, &Op::code);
    const Op* loop = fill != users.rend() ? passes::loop_around(**fill) : nullptr;
    if (loop == nullptr) return std::nullopt;
    return LiveRange{
        &ring, std::min(order_.index(*users.front()), order_.index(*loop)),
        std::max(order_.index(*users.back()), order_.index(loop->region().terminator()))};
  }

  static bool can_join(const LiveRange& range, const std::vector<LiveRange>& group) {
    const Attributes& own = range.ring->attrs;
    const Attributes& largest = group[0].ring->attrs;
    // A late release takes a second stage, which must not cost more than a ring of its own.
    const bool is_dearer = own.flag(Attr::late_release) && !largest.flag(Attr::late_release) &&
                           largest.get(Attr::bytes) > 2 * own.get(Attr::bytes);
    return !is_dearer && own.get(Attr::arrivals) == largest.get(Attr::arrivals) &&
           std::ranges::all_of(group, [&](const LiveRange& other) {
             return range.end < other.begin || other.end < range.begin;
           });
  }

  void merge(Op& ring, Op& heir) {
    if (ring.attrs.flag(Attr::late_release)) heir.attrs.set({Attr::late_release, true});
    for (Op* user : uses_[ring.result()])
      std::ranges::replace(user->operands, ring.result(), heir.result());
    ring.erase();
  }

  Region& body_;
  passes::Uses uses_;
  passes::ProgramOrder order_;
};

}  // namespace

void share_rings(Kernel& kernel) { RingSharing(kernel).run(); }

}  // namespace tilewire::cuda
