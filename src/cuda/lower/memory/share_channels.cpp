#include <algorithm>
#include <optional>
#include <span>

#include "cuda/lower/passes.h"
#include "passes/flow.h"

// A channel is a queue that both roles walk in program order. So it can carry one loop's tiles and
// then another's, as long as the first has released every stage before the second acquires one.
namespace tilewire::cuda {
namespace {

using namespace ir;

/// From a channel's first use to its last, in program order.
struct LiveRange {
  Op* channel;
  int begin;
  int end;
};

class ChannelSharing {
 public:
  ChannelSharing(Kernel& kernel, Sharing sharing)
      : sharing_(sharing), body_(*kernel.body), uses_(passes::find_uses(body_)), order_(body_) {}

  void run() {
    std::vector<LiveRange> ranges;
    for (const auto& op : body_.ops) {
      if (op->code != OpCode::channel || mixes_copies(*op)) continue;
      if (const std::optional<LiveRange> range = live_range(*op)) ranges.push_back(*range);
    }
    // The largest stages choose first, so that a channel's stages need not grow.
    std::ranges::stable_sort(ranges, std::greater{},
                             [](const LiveRange& x) { return x.channel->attrs.get(Attr::bytes); });
    std::vector<std::vector<LiveRange>> groups;
    for (const LiveRange& range : ranges) {
      // The last that is free has the smallest stages.
      const auto free = std::find_if(groups.rbegin(), groups.rend(),
                                     [&](const auto& group) { return can_join(range, group); });
      (free != groups.rend() ? *free : groups.emplace_back()).push_back(range);
    }
    for (const auto& group : groups) {
      for (const LiveRange& later : std::span(group).subspan(1))
        merge(*later.channel, *group[0].channel);
    }
  }

 private:
  /// Threads read what `cp.async` brought with no proxy fence, so TMA must not refill those bytes.
  bool mixes_copies(const Op& channel) {
    const auto& users = uses_[channel.result()];
    return std::ranges::count(users, OpCode::tma_load, &Op::code) > 0 &&
           channel.attrs.get(Attr::arrivals) > 1;
  }

  /// A channel lives through the whole loop that fills it: its stages cross the back edge. One that
  /// only carries what a role sends has no range.
  std::optional<LiveRange> live_range(Op& channel) {
    const auto& users = uses_[channel.result()];
    // Of a skewed loop's two fills, the later is the one inside.
    const auto fill =
        std::ranges::find(users.rbegin(), users.rend(), OpCode::producer_acquire, &Op::code);
    if (fill == users.rend()) return std::nullopt;
    LiveRange range{&channel, order_.index(*users.front()), order_.index(*users.back())};
    const Op* loop = passes::loop_around(**fill);
    if (loop != nullptr && sharing_ == Sharing::between_loops) {
      range.begin = std::min(range.begin, order_.index(*loop));
      range.end = std::max(range.end, order_.index(loop->region().terminator()));
    }
    return range;
  }

  static bool can_join(const LiveRange& range, const std::vector<LiveRange>& group) {
    const Attributes& own = range.channel->attrs;
    const Attributes& largest = group[0].channel->attrs;
    // A late release takes a second stage, which must not cost more than a channel of its own.
    const bool is_dearer = own.flag(Attr::late_release) && !largest.flag(Attr::late_release) &&
                           largest.get(Attr::bytes) > 2 * own.get(Attr::bytes);
    return !is_dearer && own.get(Attr::arrivals) == largest.get(Attr::arrivals) &&
           std::ranges::all_of(group, [&](const LiveRange& other) {
             return range.end < other.begin || other.end < range.begin;
           });
  }

  void merge(Op& channel, Op& heir) {
    if (channel.attrs.flag(Attr::late_release)) heir.attrs.set({Attr::late_release, true});
    for (Op* user : uses_[channel.result()])
      std::ranges::replace(user->operands, channel.result(), heir.result());
    channel.erase();
  }

  Sharing sharing_;
  Region& body_;
  passes::Uses uses_;
  passes::ProgramOrder order_;
};

}  // namespace

void share_channels(Kernel& kernel, Sharing sharing) { ChannelSharing(kernel, sharing).run(); }

}  // namespace tilewire::cuda
