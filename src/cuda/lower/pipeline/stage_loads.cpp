#include <algorithm>
#include <unordered_set>

#include "cuda/analysis/access_layouts.h"
#include "cuda/analysis/effects.h"
#include "cuda/analysis/element_bits.h"
#include "cuda/analysis/index_patterns.h"
#include "cuda/analysis/producer_tiles.h"
#include "cuda/analysis/product_layouts.h"
#include "cuda/analysis/shared_layouts.h"
#include "cuda/lower/passes.h"
#include "passes/dead_code.h"
#include "passes/flow.h"

namespace tilewire::cuda {
namespace {

using namespace ir;
using Obstacle = std::optional<std::string>;

/// A load or a gather that goes through a channel.
struct StagedLoad {
  Op* load = nullptr;
  OpCode copy = OpCode::async_copy;
  std::size_t axis = 0;  // the array's, with unit stride
  LinearMap offsets;
  // What products read in place: the load's result, reshaped or permuted, with its offsets. Empty
  // if the tile goes on into registers.
  std::vector<std::pair<Value*, LinearMap>> views;
  Op* first_use = nullptr;  // both in the load's region
  Op* last_use = nullptr;
  bool feeds_wgmma = false;
  const Op* rounding = nullptr;  // a conversion to tfloat32 that TMA makes on the way
};

class Stager {
 public:
  Stager(Kernel& kernel, const Plan& plan, Remarks& remarks)
      : kernel_(kernel),
        plan_(plan),
        remarks_(remarks),
        ops_(all_ops(*kernel.body)),
        alignment_(kernel),
        patterns_(kernel, alignment_),
        producer_tiles_(kernel),
        uses_(passes::find_uses(*kernel.body)),
        order_(*kernel.body) {}

  void run() {
    const auto operands = feeding_products(
        [](const Op& op) { return op.code == OpCode::convert || op.code == OpCode::bitcast; });
    ingredients_ = feeding_products([](const Op& op) { return op.has(kElementwise); });
    prefetch_vectors();
    std::vector<std::vector<StagedLoad>> groups;
    for (Op* op : ops_) {
      if (op->code != OpCode::load && op->code != OpCode::gather) continue;
      const bool prefetches = op->attrs.flag(Attr::prefetch) && !ingredients_.empty();
      if (!ingredients_.contains(op->result()) && !prefetches) continue;
      StagedLoad staged{op};
      if (const auto obstacle = examine(staged)) {
        if (operands.contains(op->result()))
          remarks_.add(*op, "this load goes through registers, with no pipeline: " + *obstacle);
      } else if (!groups.empty() && share_a_stage(groups.back().back(), staged)) {
        groups.back().push_back(staged);
      } else {
        groups.push_back({staged});
      }
    }
    for (const auto& group : groups) make_channel(group);
    replace_uses(*kernel_.body, replacements_);
  }

 private:
  /// The tiles that reach a product's factor through changes of shape, and operations that `pass`.
  template <class Passes>
  [[nodiscard]] std::unordered_set<const Value*> feeding_products(Passes pass) const {
    std::unordered_set<const Value*> tiles;
    for (std::size_t i = ops_.size(); i-- > 0;) {
      const Op& op = *ops_[i];
      if (is_product(op)) {
        tiles.insert(op.operands.begin(), op.operands.begin() + 2);
      } else if ((relabels(op) || pass(op)) && tiles.contains(op.result())) {
        tiles.insert(op.operands.begin(), op.operands.end());
      }
    }
    return tiles;
  }

  /// A vector that is spread over a factor, such as attention's statistics, would be awaited
  /// between two products. Where `prefetch_loads` has no registers for it, the producer brings it.
  void prefetch_vectors() {
    constexpr int kRegistersOfAVector = 16;
    if (plan_.most_registers() - plan_.registers >= kRegistersOfAVector) return;
    const auto spread = feeding_products(
        [](const Op& op) { return op.has(kElementwise) || op.code == OpCode::broadcast; });
    for (Op* op : ops_) {
      const Op* loop = op->code == OpCode::load ? passes::loop_around(*op) : nullptr;
      if (loop == nullptr || !contains(loop->region(), OpCode::wgmma) ||
          !spread.contains(op->result()) || ingredients_.contains(op->result())) {
        continue;
      }
      const Type& tile = op->result()->type;
      if (!is_single(op->result()) && tile.size() == tile.shape.back() &&
          !obstacle_to_tma(*op, alignment_, plan_.target))
        op->attrs.set({Attr::prefetch, true});
    }
  }

  Obstacle examine(StagedLoad& staged) {
    Op& load = *staged.load;
    if (!plan_.stage_loads) return "shared memory has no room for a pipeline";
    if (auto obstacle = load.code == OpCode::load ? examine_load(staged) : examine_gather(staged))
      return obstacle;
    if (load.code == OpCode::load && plan_.target.chip().tma &&
        !obstacle_to_tma(load, alignment_, plan_.target))
      staged.rounding = only_rounding(load.result());
    if (auto obstacle = read_in_place(staged)) {
      // Outside a loop there is nothing to run ahead of, and the stage is only worth its room
      // there.
      if (!plan_.overlap || passes::loop_around(load) == nullptr) return obstacle;
      if (!load.attrs.flag(Attr::prefetch))
        remarks_.add(load, "this tile passes through registers after its pipeline: " + *obstacle);
      staged.views.clear();
      staged.first_use = staged.last_use = nullptr;
      staged.feeds_wgmma = false;
      staged.rounding = nullptr;
    }
    if (load.code != OpCode::load || !plan_.target.chip().tma) return std::nullopt;
    if (const auto obstacle = obstacle_to_tma(load, alignment_, plan_.target)) {
      remarks_.add(load, "this load uses cp.async, not TMA: " + *obstacle);
    } else {
      staged.copy = OpCode::tma_load;
    }
    return std::nullopt;
  }

  /// The conversion from float32 to tfloat32 that is a tile's only use, but for changes of shape.
  const Op* only_rounding(const Value* tile) {
    if (tile->type.dtype != DType::float32 || uses_[tile].size() != 1) return nullptr;
    const Op& user = *uses_[tile][0];
    if (relabels(user)) return only_rounding(user.result());
    const bool rounds = user.code == OpCode::convert && user.attrs.entries().empty() &&
                        user.result()->type.dtype == DType::tfloat32;
    return rounds ? &user : nullptr;
  }

  Obstacle examine_load(StagedLoad& staged) const {
    if (auto obstacle = obstacle_to_boxes(*staged.load, alignment_)) return obstacle;
    staged.axis = alignment_.contiguous_axis(*staged.load).value_or(0);
    staged.offsets = Boxes(staged.load->result()->type, staged.axis).offsets;
    return std::nullopt;
  }

  Obstacle examine_gather(StagedLoad& staged) const {
    const Op& gather = *staged.load;
    const Type& tile = gather.result()->type;
    const Run run = patterns_.run_of(gather);
    const int piece_bits = log2_of(16 / byte_width(tile.dtype));
    if (gather.attrs.flag(Attr::network)) return "it may cross the network";
    if (std::ssize(run.bits) < piece_bits)
      return "its indices are not known to run along an axis of unit stride for 16 bytes";
    if (run.vector < 1 << piece_bits || !run.aligned)
      return "its rows are not known to start at multiples of 16 bytes";
    if (!run.masked_as_one) return "its mask may change within 16 bytes";
    if (!is_zero(gather.operands.back())) return "its padding is not zero";
    if (auto obstacle = obstacle_to_indexing(gather)) return obstacle;
    for (std::size_t axis = 0; axis < tile.shape.size(); ++axis) {
      if (entries(axis_bits(tile.shape, axis), 0, piece_bits) != entries(run.bits, 0, piece_bits))
        continue;
      staged.copy = OpCode::async_gather;
      staged.axis = run.axis;
      staged.offsets = Boxes(tile, axis).offsets;
      return obstacle_to_boxes(tile, axis);
    }
    return "its neighbours in the array are not neighbours in the tile";
  }

  /// Each thread of the producer needs its own indices and mask. What it cannot compute is sent to
  /// it, but not in each iteration: it would then never run ahead.
  [[nodiscard]] Obstacle obstacle_to_indexing(const Op& gather) const {
    constexpr int kLargestSent = 4096;  // bytes
    const Op* loop = passes::loop_around(gather);
    std::unordered_set<const Value*> seen;
    for (Values pending(gather.operands.begin(), gather.operands.end() - 1); !pending.empty();) {
      const Value* tile = pending.back();
      pending.pop_back();
      if (!needs_layout(tile->type) || !seen.insert(tile).second) continue;
      // A tile that feeds a product may itself be staged, and then only the consumers have it.
      const bool may_be_staged =
          tile->op != nullptr && tile->op->has(kReads) && ingredients_.contains(tile);
      if (producer_tiles_.can_repeat(tile) && !may_be_staged) {
        pending.insert(pending.end(), tile->op->operands.begin(), tile->op->operands.end());
      } else if (loop == nullptr || passes::varies_in(tile, *loop) ||
                 tile_bytes(tile->type) > kLargestSent) {
        if (tile->op == nullptr)
          return "its indices come from a tile that a loop changes other than by adding scalars";
        return "in each iteration, its indices come from a branch, a reduction or an array that "
               "the kernel writes";
      }
    }
    return std::nullopt;
  }

  Obstacle read_in_place(StagedLoad& staged) {
    if (auto obstacle = follow(staged, staged.load->result(), staged.offsets)) return obstacle;
    const bool leaves = std::any_of(staged.load->position, std::next(staged.last_use->position),
                                    [](const auto& op) { return passes::leaves_early(*op); });
    if (leaves) return "a break or continue lies between it and its last product";
    return std::nullopt;
  }

  Obstacle follow(StagedLoad& staged, Value* view, const LinearMap& offsets) {
    staged.views.emplace_back(view, offsets);
    for (Op* user : uses_[view]) {
      if (relabels(*user) || user->code == OpCode::bitcast || user == staged.rounding) {
        const LinearMap moved = relabels(*user) ? compose(offsets, source_map(*user)) : offsets;
        if (auto obstacle = follow(staged, user->result(), moved)) return obstacle;
        continue;
      }
      if (!is_product(*user) || user->operands[2] == view) return "it is converted or computed on";
      if (user->code == OpCode::wgmma && !wgmma_reads(*user, view, offsets)) {
        return "WGMMA needs this dtype's operands contiguous along K";
      }
      staged.feeds_wgmma = staged.feeds_wgmma || user->code == OpCode::wgmma;
      Op* use = passes::ancestor_in(*staged.load->parent, *user);
      if (staged.first_use == nullptr || earlier(use, staged.first_use)) staged.first_use = use;
      if (staged.last_use == nullptr || earlier(staged.last_use, use)) staged.last_use = use;
    }
    return std::nullopt;
  }

  [[nodiscard]] bool wgmma_reads(const Op& product, const Value* view,
                                 const LinearMap& offsets) const {
    const int width = instruction_width(product, accumulator_layout(product, plan_.thread_bits()));
    return (product.operands[0] != view || describe(Operand(product, 0), offsets, 64)) &&
           (product.operands[1] != view || describe(Operand(product, 1), offsets, width));
  }

  [[nodiscard]] bool earlier(const Op* a, const Op* b) const {
    return order_.index(*a) < order_.index(*b);
  }

  /// Loads that are first needed together arrive together, if the earlier can sink to the later.
  static bool share_a_stage(const StagedLoad& first, const StagedLoad& second) {
    if (first.first_use == nullptr || first.first_use != second.first_use) return false;
    return std::none_of(first.load->position, second.load->position, [](const auto& op) {
      return op->has(kControl) || passes::has_side_effect(*op);
    });
  }

  void make_channel(const std::vector<StagedLoad>& group) {
    std::vector<Type> buffers;
    int tma_bytes = 0;
    bool copies = false;
    bool needs_fence = false;
    for (const StagedLoad& staged : group) {
      const Type& tile = staged.load->result()->type;
      const bool tma = staged.copy == OpCode::tma_load;
      const DType dtype = staged.rounding != nullptr ? DType::tfloat32 : tile.dtype;
      buffers.push_back(Type::shared(dtype, tile.shape, staged.offsets));
      tma_bytes += tma ? tile_bytes(tile) : 0;
      copies = copies || !tma;
      needs_fence = needs_fence || (!tma && staged.feeds_wgmma);
    }

    Cursor at = Cursor::before(*group.back().load);
    Value* channel =
        Cursor::at_start(*kernel_.body, at.location()).value(OpCode::channel, {}, Type::channel());
    Op& stage =
        at.add(OpCode::producer_acquire, {channel}, buffers, {{Attr::expected_bytes, tma_bytes}});
    channel->op->attrs = {
        {Attr::from, Role::producer},
        {Attr::to, Role::consumer},
        {Attr::thread_writes, copies ? ThreadWrites::cp_async : ThreadWrites::none},
        {Attr::bytes, stage_offsets(stage).back()},
        {Attr::arrivals, (tma_bytes > 0 ? 1 : 0) + (copies ? plan_.copying_threads() : 0)}};
    for (std::size_t i = 0; i < group.size(); ++i) {
      Values operands = group[i].load->operands;
      if (group[i].copy == OpCode::async_gather) operands.pop_back();
      operands.insert(operands.end(), {stage.result(i), channel});
      Op& copy = at.add(group[i].copy, operands, {}, {{Attr::axis, group[i].axis}});
      copy.location = group[i].load->location;
      if (copy.code == OpCode::async_gather)
        copy.attrs.set({Attr::unchecked, group[i].load->attrs.flag(Attr::unchecked)});
    }
    at.add(OpCode::producer_commit, {channel});
    // Waiting here, not at the first use, keeps the loads before the block's later writes.
    Op& wait = at.add(OpCode::consumer_wait, {channel}, buffers);
    if (needs_fence) at.add(OpCode::fence_async);
    if (group[0].views.empty()) return read_into_registers(at, group[0], wait);

    Op* last_use = group[0].last_use;
    for (const StagedLoad& staged : group) {
      if (earlier(last_use, staged.last_use)) last_use = staged.last_use;
    }
    Cursor::after(*last_use).add(OpCode::consumer_release, {channel});
    for (std::size_t i = 0; i < group.size(); ++i) hand_to_products(at, group[i], wait.result(i));
  }

  void hand_to_products(Cursor& at, const StagedLoad& staged, Value* stage) {
    stage->name = staged.load->result()->name;
    for (const auto& [view, offsets] : staged.views) {
      const Type type = Type::shared(view->type.dtype, view->type.shape, offsets);
      Value* buffer = type == stage->type ? stage : at.value(OpCode::shared_view, {stage}, type);
      for (Op* user : uses_[view]) {
        if (!is_product(*user)) continue;
        std::ranges::replace(user->operands, view, buffer);
        if (user->code != OpCode::wgmma) fence_reads(*user, staged);
      }
    }
  }

  void read_into_registers(Cursor& at, const StagedLoad& staged, const Op& wait) {
    const Value* loaded = staged.load->result();
    Value* tile = at.value(OpCode::shared_load, {wait.result()}, loaded->type);
    tile->name = loaded->name;
    replacements_[loaded] = tile;
    at.add(OpCode::consumer_release, wait.operands);
    fence_reads(*tile->op, staged);
  }

  /// The release of a stage can overtake ordinary loads from it, and TMA would refill it under
  /// them.
  static void fence_reads(Op& reader, const StagedLoad& staged) {
    const bool is_fenced = (*std::next(reader.position))->code == OpCode::fence_async;
    if (staged.copy == OpCode::tma_load && !is_fenced)
      Cursor::after(reader).add(OpCode::fence_async);
  }

  Kernel& kernel_;
  const Plan& plan_;
  Remarks& remarks_;
  std::vector<Op*> ops_;
  passes::Alignment alignment_;
  IndexPatterns patterns_;
  ProducerTiles producer_tiles_;
  passes::Uses uses_;
  passes::ProgramOrder order_;
  std::unordered_set<const Value*> ingredients_;  // of the products' factors
  ValueMap replacements_;
};

}  // namespace

void stage_loads(Kernel& kernel, const Plan& plan, Remarks& remarks) {
  Stager(kernel, plan, remarks).run();
}

}  // namespace tilewire::cuda
