#include <algorithm>

#include "cuda/analysis/effects.h"
#include "cuda/analysis/shared_layouts.h"
#include "cuda/lower/passes.h"
#include "passes/flow.h"
#include "tilewire/device/abi.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

constexpr int kMostStages = 6;
static_assert(kMostStages < device::kMapSlots);
constexpr int kDmaBarrierBytes = 32;
constexpr int kSmallBuffer = 256;        // these get room of their own, which saves a barrier,
constexpr int kRoomForSmall = 2 * 1024;  // while this lasts

int bytes_of(const Op& op) { return op.attrs.get<int>(Attr::bytes); }

bool is_senders(const Op& channel) { return channel.attrs.get<Role>(Attr::to) == Role::sender; }

int aligned(int offset, int bytes) {
  const int alignment = std::clamp(static_cast<int>(std::bit_floor(static_cast<unsigned>(bytes))),
                                   16, kSwizzleAlignment);
  return (offset + alignment - 1) / alignment * alignment;
}

class Planner {
 public:
  Planner(Kernel& kernel, const Plan& plan)
      : kernel_(kernel),
        plan_(plan),
        uses_(passes::find_uses(*kernel.body)),
        order_(*kernel.body) {}

  int run() {
    std::vector<Op*> channels;
    std::vector<Op*> dmas;
    std::vector<Op*> buffers;
    walk(*kernel_.body, [&](Op& op) {
      if (op.code == OpCode::shared_alloc) buffers.push_back(&op);
      if (op.code == OpCode::cluster_peer || op.code == OpCode::copier)
        op.attrs.set({Attr::offset, take(bytes_of(op), 16)});
      if (op.code == OpCode::dma) {
        op.attrs.set({Attr::barriers, take(kDmaBarrierBytes, 8)});
        dmas.push_back(&op);
      }
      if (op.code != OpCode::channel) return;
      const bool carries_scalars = bytes_of(op) < kSwizzleAlignment;
      op.attrs.set({Attr::barriers, take(16 * (carries_scalars ? 1 : kMostStages), 8)});
      const bool alternates =
          op.attrs.flag(Attr::late_release) || (!carries_scalars && is_senders(op));
      op.attrs.set({Attr::stages, alternates ? 2 : 1});
      if (carries_scalars) op.attrs.set({Attr::offset, take(bytes_of(op), 8)});
      if (!carries_scalars) channels.push_back(&op);
    });

    std::erase_if(buffers, [&](Op* buffer) {
      const bool own = bytes_of(*buffer) <= kSmallBuffer && end_ < kRoomForSmall;
      if (own) place(*buffer, bytes_of(*buffer));
      return own;
    });
    std::erase_if(buffers, [&](Op* buffer) {
      const bool own =
          buffer->attrs.flag(Attr::outlives_uses) && !buffer->attrs.flag(Attr::store_buffer);
      if (own) place(*buffer, bytes_of(*buffer));
      return own;
    });
    for (Op* dma : dmas) place(*dma, bytes_of(*dma));
    for (const Op* role : roles_of(kernel_)) share_space(role->region(), buffers);
    for (Op* buffer : borrowers_)
      Cursor::after(*buffer).add(OpCode::store_wait, {buffer->result()}, {},
                                 {{Attr::source_only, true}});
    add_stages(channels);
    for (Op* channel : channels)
      place(*channel, channel->attrs.get<int>(Attr::stages) * bytes_of(*channel));
    return end_;
  }

 private:
  int take(int bytes, int like) {
    const int offset = aligned(end_, like);
    end_ = offset + bytes;
    return offset;
  }

  void place(Op& op, int bytes) { op.attrs.set({Attr::offset, take(bytes, bytes)}); }

  /// Places the two buffers through which all of a role's large TMA stores pass.
  void place_store_buffers(const std::vector<Op*>& stores) {
    int bytes = 0;
    for (const Op* buffer : stores) bytes = std::max(bytes, bytes_of(*buffer));
    const int first = stores.empty() ? end_ : take(2 * bytes, bytes);
    for (Op* buffer : stores)
      buffer->attrs.set(
          {Attr::offset, first + (buffer->attrs.get(Attr::store_buffer) - 1) * bytes});
  }

  /// Scratch can borrow the stores' buffers between two stores, at the price of a wait for the last
  /// one. In a pipelined loop that stores nothing itself, that wait would stall every iteration.
  bool may_borrow(const Op& buffer, const std::vector<Op*>& stores) {
    const Region& loop = passes::loop_around(buffer)->region();
    if (contains(loop, OpCode::consumer_wait) && !contains(loop, OpCode::tma_store)) return false;
    return std::ranges::none_of(stores, [&](const Op* store) {
      return order_.index(*store) > order_.index(buffer) &&
             order_.index(*store) <= last_use(buffer);
    });
  }

  /// First fit, among the buffers of one role whose lives overlap.
  void share_space(const Region& role, std::vector<Op*> buffers) {
    struct Placed {
      int begin;
      int end;
      int last_use;
    };
    std::erase_if(buffers, [&](Op* op) { return passes::ancestor_in(role, *op) == nullptr; });
    std::vector<Op*> stores = buffers;
    std::erase_if(stores, [](const Op* op) { return !op->attrs.flag(Attr::store_buffer); });
    const int base = end_;
    place_store_buffers(stores);
    const int past_stores = end_;
    std::vector<Placed> live;
    for (Op* buffer : buffers) {
      if (buffer->attrs.flag(Attr::store_buffer)) continue;
      std::erase_if(live,
                    [&](const Placed& other) { return other.last_use < order_.index(*buffer); });
      std::ranges::sort(live, {}, &Placed::begin);
      const int bytes = bytes_of(*buffer);
      int offset =
          aligned(!stores.empty() && may_borrow(*buffer, stores) ? base : past_stores, bytes);
      for (const Placed& other : live) {
        if (offset + bytes > other.begin && offset < other.end) offset = aligned(other.end, bytes);
      }
      buffer->attrs.set({Attr::offset, offset});
      live.push_back({offset, offset + bytes, last_use(*buffer)});
      end_ = std::max(end_, offset + bytes);
      if (offset < past_stores) borrowers_.push_back(buffer);
    }
  }

  /// A use inside a loop lasts until the loop ends.
  int last_use(const Op& buffer) {
    int last = order_.index(buffer);
    for (Op* user : uses_[buffer.result()]) {
      const Op& next = **std::next(passes::ancestor_in(*buffer.parent, *user)->position);
      last = std::max(last, order_.index(next) - 1);
    }
    return last;
  }

  /// Whether a block fills the channel more than once.
  bool refilled(const Op& channel) {
    const auto& users = uses_[channel.result()];
    if (std::ranges::count(users, OpCode::producer_acquire, &Op::code) > 1) return true;
    return std::ranges::any_of(users, [](const Op* user) {
      const Op* loop = passes::loop_around(*user);
      return loop != nullptr && passes::loop_around(*loop) != nullptr;
    });
  }

  [[nodiscard]] int resident_by_registers() const {
    return std::max(kSmRegisters / ((plan_.threads + kWarp) * plan_.registers), 1);
  }

  /// A lone warpgroup cannot hide its own latencies, so once it has three stages it leaves room for
  /// as many CTAs as the registers allow.
  [[nodiscard]] int resident_ctas() const {
    constexpr int kMost = 4;
    if (plan_.threads > kWarpgroup) return 1;
    return std::clamp(resident_by_registers(), 2, kMost);
  }

  void add_stages(const std::vector<Op*>& channels) {
    int used = aligned(end_, kSwizzleAlignment);
    for (const Op* channel : channels)
      used += channel->attrs.get<int>(Attr::stages) * bytes_of(*channel);
    enum class Filled : std::uint8_t { once, in_loops, by_stores };
    const auto how_filled = [&](const Op& channel) {
      if (is_senders(channel)) return Filled::by_stores;
      return refilled(channel) ? Filled::in_loops : Filled::once;
    };
    const auto grow = [&](Filled kind, int stages, int budget) {
      for (Op* channel : channels) {
        if (how_filled(*channel) != kind || channel->attrs.get(Attr::stages) != stages - 1 ||
            used + bytes_of(*channel) > budget)
          continue;
        channel->attrs.set({Attr::stages, stages});
        used += bytes_of(*channel);
      }
    };
    // Each CTA also costs the driver 1 KiB.
    const int whole = plan_.target.chip().shared_bytes;
    const auto share_of = [&](int sharers) { return (whole + 1024) / sharers - 1024; };
    // A hint that the registers or the fewest stages rule out would only cost stages.
    const bool moves_registers = roles_of(kernel_)[0]->attrs.flag(Attr::registers);
    int hint = moves_registers ? 0
                               : std::min(kernel_.hints.occupancy,
                                          std::max(resident_by_registers(), resident_ctas()));
    while (hint > 1 && used > share_of(hint)) --hint;
    const int share = share_of(hint > 0 ? hint : resident_ctas());
    for (int stages = 2; stages <= kMostStages; ++stages) {
      // Loading the next block's first tile early gains more than a fifth stage does.
      if (stages == 5) grow(Filled::once, 2, share);
      grow(Filled::in_loops, stages, stages <= 3 && hint == 0 ? whole : share);
    }
    for (int stages = 3; stages <= kMostStages; ++stages) grow(Filled::by_stores, stages, share);
  }

  Kernel& kernel_;
  const Plan& plan_;
  passes::Uses uses_;
  passes::ProgramOrder order_;
  std::vector<Op*> borrowers_;  // of the stores' buffers
  int end_ = device::kReservedSharedBytes;
};

}  // namespace

int plan_shared_memory(Kernel& kernel, const Plan& plan) { return Planner(kernel, plan).run(); }

}  // namespace tilewire::cuda
