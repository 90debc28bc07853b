#include <algorithm>

#include "cuda/analysis/access_layouts.h"
#include "cuda/analysis/collectives.h"
#include "cuda/analysis/effects.h"
#include "cuda/analysis/element_bits.h"
#include "cuda/analysis/index_patterns.h"
#include "cuda/analysis/producer_tiles.h"
#include "cuda/analysis/product_layouts.h"
#include "cuda/analysis/shared_layouts.h"
#include "cuda/lower/passes.h"
#include "cuda/lower/pipeline/channels.h"
#include "cuda/lower/tiles/layout_classes.h"
#include "passes/dead_code.h"
#include "passes/flow.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

bool is_access(const Op& op) { return op.code == OpCode::load || op.code == OpCode::store; }
bool on_tensor_cores(const Op& op) { return is_product(op) && unit_of(op.code)->tensor_cores; }

/// Whether operand `i` has the layout in which `op` works. The others have one of their own.
bool in_step(const Op& op, std::size_t i) {
  if (op.code == OpCode::wgmma) return i == 2;
  if (op.code == OpCode::async_gather) return false;
  return !op.has(kControl) && !op.has(kTerminator) && !moves_elements(op) && !op.has(kCollective) &&
         op.code != OpCode::print;
}

class Assigner {
 public:
  Assigner(Kernel& kernel, const Plan& plan, Remarks& remarks)
      : kernel_(kernel),
        plan_(plan),
        thread_bits_(plan.thread_bits()),
        remarks_(remarks),
        alignment_(kernel),
        producer_tiles_(kernel),
        ops_(all_ops(*kernel.body)) {
    const IndexPatterns patterns(kernel, alignment_);
    const passes::Uses uses = passes::find_uses(*kernel.body);
    for (const Op* op : ops_) {
      if (!is_indexed(*op)) continue;
      Run& run = runs_[op] = patterns.run_of(*op);
      const bool used = !op->results.empty() && uses.contains(op->result());
      if (!moves_vectors(*op, used, plan.target)) run.vector = 1;
    }
  }

  void run() {
    for (const Op* op : ops_) note_if_recomputable(*op);
    std::erase_if(
        ops_, [&](const Op* op) { return op->results.size() == 1 && recomputable(op->result()); });
    for (Op* op : ops_) join(*op);
    for (const Op* op : ops_) link(*op);
    choose();
    for (Op* op : ops_) apply(*op);
  }

 private:
  void note_if_recomputable(const Op& op) {
    constexpr int kLongestChain = 48;
    const bool cheap = op.has(kElementwise) || moves_elements(op) || op.code == OpCode::reshape ||
                       (op.has(kPure) && op.operands.empty());
    if (!cheap || !needs_layout(op.result()->type)) return;
    int depth = 1;
    for (const Value* operand : op.operands) {
      if (held(operand)) return;
      if (recomputable(operand)) depth = std::max(depth, depths_[operand] + 1);
    }
    if (depth <= kLongestChain) depths_[op.result()] = depth;
  }

  [[nodiscard]] bool recomputable(const Value* value) const { return depths_.contains(value); }
  [[nodiscard]] bool held(const Value* value) const {
    return needs_layout(value->type) && !recomputable(value);
  }

  /// The tile whose shape the operation works in; null if it works on none.
  static const Value* subject(const Op& op) {
    for (std::size_t i = 0; i < op.operands.size(); ++i) {
      if (in_step(op, i) && needs_layout(op.operands[i]->type)) return op.operands[i];
    }
    const bool makes_tile =
        !op.has(kControl) && !op.results.empty() && needs_layout(op.result()->type);
    return makes_tile ? op.result() : nullptr;
  }

  void join(Op& op) {
    for (const passes::Flow& flow : passes::flows_from(op)) {
      if (held(flow.from())) classes_.join(flow.from(), flow.to);
      // A counted loop's argument and result are one variable, even if nothing is carried into
      // both.
      if (op.code == OpCode::for_) classes_.join(flow.to, op.result(flow.operand - 3));
    }
    if (op.has(kControl)) return;
    for (std::size_t i = 0; i < op.operands.size(); ++i) {
      if (in_step(op, i) && held(op.operands[i])) classes_.join(op.operands[i], &op);
    }
    for (const auto& result : op.results) {
      classes_.join(result.get(),
                    op.code == OpCode::reduce ? LayoutClasses::Node{op.result()} : &op);
    }
  }

  void link(const Op& op) {
    if (op.code == OpCode::reduce && needs_layout(op.result()->type))
      classes_.link(&op, op.result(), reduced(op));
    if (!moves_elements(op) || !held(op.operands[0])) return;
    classes_.link(&op, op.operands[0], source_map(op));
    if (op.result()->type.size() == op.operands[0]->type.size()) {
      classes_.link(op.operands[0], &op, inverse(source_map(op)));
    }
  }

  static LinearMap reduced(const Op& op) {
    return dropping(op.operands[0]->type.size(), combined_bits(op));
  }

  void choose() {
    for (const Op* op : ops_) {
      if (on_tensor_cores(*op)) classes_.offer(op, accumulator_layout(*op, thread_bits_));
    }
    for (const Op* op : ops_) {
      if (op->code == OpCode::wgmma && held(op->operands[0]))
        classes_.offer(op->operands[0], left_layout(*op));
    }
    for (const Op* op : ops_) keep_when_doubled(*op);

    // Larger tiles decide first. Among equals, the access with the longest vector does, then an
    // access by index, which wants neighbouring lanes on neighbouring elements.
    struct Wish {
      std::pair<std::int64_t, int> weight;
      LayoutClasses::Node node;
      Layout layout;
    };
    std::vector<Wish> wishes;
    const auto wish = [&](LayoutClasses::Node node, const Type& tile, int weight) {
      wishes.push_back(
          {{tile.size(), weight}, node, blocked_layout(tile.shape, {}, 4, thread_bits_)});
    };
    for (Op* op : ops_) {
      const Value* tile = subject(*op);
      if (op->has(kCollective) && !op->results.empty()) {
        constexpr int kAboveAnyAccess = 32;
        const auto [in, out] = wire_layouts(*op, thread_bits_);
        wishes.push_back({{op->operands[0]->type.size(), kAboveAnyAccess}, op->operands[0], in});
        wishes.push_back({{op->result()->type.size(), kAboveAnyAccess}, op, out});
      } else if (tile != nullptr && (is_access(*op) || is_indexed(*op))) {
        const int vector = is_access(*op)
                               ? alignment_.row_alignment(*op) / byte_width(tile->type.dtype)
                               : runs_.at(op).vector;
        wishes.push_back({{tile->type.size(), vector + (is_access(*op) || vector > 1 ? 1 : 0)},
                          op,
                          best_for(*op)});
      } else if (tile != nullptr && op->code == OpCode::shared_load) {
        wishes.push_back({{tile->type.size(), 1}, op, best_for_staged(*op)});
      } else if (tile != nullptr) {
        wish(op, tile->type, 0);
      }
      for (const passes::Flow& flow : passes::flows_from(*op)) {
        if (needs_layout(flow.to->type)) wish(flow.to, flow.to->type, -1);
      }
    }
    std::ranges::stable_sort(wishes, std::greater<>(), &Wish::weight);
    for (const Wish& next : wishes) classes_.offer(next.node, next.layout);
  }

  /// `cat` and `insert` repeat each half. Those of a product's sums stay with their threads.
  void keep_when_doubled(const Op& op) {
    if (op.code != OpCode::broadcast || op.result()->type.size() != 2 * op.operands[0]->type.size())
      return;
    if (!classes_.is_decided(op.operands[0])) return;
    const Layout half = classes_.layout(op.operands[0]);
    if (half.copy_bits() != 0) return;
    const LinearMap to_half = source_map(op);
    const LinearMap to_whole = inputs_within(to_half, ~0U);
    classes_.offer(&op, {compose(to_whole, half.registers) +
                             (identity_map(static_cast<int>(to_half.size())) - to_whole),
                         compose(to_whole, half.threads)});
  }

  /// The bits of an access's element number along which addresses follow one another.
  [[nodiscard]] LinearMap neighbours(const Op& access) const {
    if (is_indexed(access)) return runs_.at(&access).bits;
    const auto axis = alignment_.contiguous_axis(access);
    return axis ? axis_bits(subject(access)->type.shape, *axis) : LinearMap{};
  }

  [[nodiscard]] Layout best_for(const Op& access) const {
    if (is_access(access)) return coalesced_layout(access, alignment_, thread_bits_);
    const Run& run = runs_.at(&access);
    return blocked_layout(subject(access)->type.size(), run.bits, run.vector, thread_bits_);
  }

  /// A tile that leaves a channel's stage may go into a buffer of another order. A thread then
  /// takes small blocks, so that both moves are of vectors.
  Layout best_for_staged(const Op& load) {
    const Type& stage = load.operands[0]->type;
    const LinearMap reads = bits_by_offset(stage);
    const int vector_bits = log2_of(16 / byte_width(stage.dtype));
    const auto store = std::ranges::find_if(ops_, [&](const Op* op) {
      return op->code == OpCode::shared_store && classes_.together(op, &load);
    });
    const LinearMap writes =
        store == ops_.end() ? reads : bits_by_offset((*store)->operands[0]->type);
    if (writes[0] == reads[0])
      return blocked_layout(stage.size(), reads, 1 << vector_bits, thread_bits_);
    const int side = std::min(vector_bits, 2);
    LinearMap order;
    for (const auto& [first, last] : {std::pair{0, side}, {side, side + 2}}) {
      order = order + (entries(reads, first, last) - order);
      order = order + (entries(writes, first, last) - order);
    }
    return blocked_layout(stage.size(), order, 1 << 2 * side, thread_bits_);
  }

  [[nodiscard]] Layout left_layout(const Op& product) const {
    return register_operand_layout(product, accumulator_layout(product, thread_bits_));
  }

  /// Its class's layout, unless the operation cannot work, or works badly, in that.
  Layout working_layout(const Op& op) {
    if (on_tensor_cores(op)) return accumulator_layout(op, thread_bits_);
    Layout layout = classes_.layout(&op);
    if (op.code == OpCode::scan) return within_warps(layout, combined_bits(op));
    if (!is_access(op) && !is_indexed(op)) return layout;
    if (subject(op)->type.size() <= std::int64_t{2} << thread_bits_) return layout;
    // A load wants whole 32-byte sectors, though L1 keeps the other half of one for the next. A
    // store has no cache to gather its pieces in.
    const int enough = (op.has(kWrites)        ? 64
                        : plan_.loads_in_place ? 16
                                               : 32) /
                       byte_width(op.operands[0]->type.dtype);
    const LinearMap along = neighbours(op);
    const Layout best = best_for(op);
    const int wanted = std::min(enough, contiguous_run(best, along));
    return contiguous_run(layout, along) < wanted ? best : layout;
  }

  /// Moves `bits` out of the warp's number, which takes other bits from the registers if it can.
  static Layout within_warps(Layout layout, std::uint32_t bits) {
    for (std::size_t i = Layout::kLaneBits; i < layout.threads.size(); ++i) {
      if ((layout.threads[i] & bits) == 0) continue;
      const auto other =
          std::ranges::find_if(layout.registers, [&](auto bit) { return (bit & bits) == 0; });
      if (other != layout.registers.end()) {
        std::swap(*other, layout.threads[i]);
      } else {
        layout.registers.push_back(std::exchange(layout.threads[i], 0));
      }
    }
    return layout;
  }

  void apply(Op& op) {
    for (const passes::Flow& flow : passes::flows_from(op)) {
      if (!needs_layout(flow.to->type)) continue;
      flow.to->type.layout = classes_.layout(flow.to);
      flow.from() = in_layout(flow.from(), classes_.layout(flow.to), op);
    }
    if (op.code == OpCode::print) {
      for (Value*& tile : op.operands) {
        tile = in_layout(tile, {identity_map(log2_of(tile->type.size())), LinearMap(thread_bits_)},
                         op);
      }
    }
    if (op.has(kControl)) {
      // A result that no path gives is never read, but is declared all the same.
      for (const auto& result : op.results) {
        if (!needs_layout(result->type)) continue;
        classes_.offer(result.get(), blocked_layout(result->type.shape, {}, 1, thread_bits_));
        result->type.layout = classes_.layout(result.get());
      }
    }
    if (op.has(kCollective) && !op.results.empty()) {
      const auto [in, out] = wire_layouts(op, thread_bits_);
      op.operands[0] = in_layout(op.operands[0], in, op);
      return set_layouts(op, out);
    }
    if (op.code == OpCode::async_gather) {
      const Layout layout = copying_layout(op.operands[op.operands.size() - 2]->type,
                                           runs_.at(&op).bits, log2_of(plan_.copying_threads()));
      for (Value*& operand : op.operands) operand = for_producer(operand, layout);
    }
    if (subject(op) == nullptr) return;
    const Layout layout = working_layout(op);
    set_layouts(op, layout);
    if (op.code == OpCode::wgmma) op.operands[0] = in_layout(op.operands[0], left_layout(op), op);
  }

  void set_layouts(Op& op, const Layout& layout) {
    for (std::size_t i = 0; i < op.operands.size(); ++i) {
      if (in_step(op, i)) op.operands[i] = in_layout(op.operands[i], layout, op);
    }
    if (moves_elements(op))
      op.operands[0] = in_layout(op.operands[0], layout.through(source_map(op)), op);
    for (const auto& result : op.results) {
      if (needs_layout(result->type))
        result->type.layout = op.code == OpCode::reduce ? layout.through(reduced(op)) : layout;
    }
  }

  /// The producer computes its indices itself, from copies of the operations that give them. What
  /// it cannot compute, the consumers send.
  Value* for_producer(Value* value, const Layout& layout) {
    if (!needs_layout(value->type)) return value;
    value = original(value);
    for (Value* version : producers_versions_[value]) {
      if (version->type.layout == layout) return version;
    }
    Cursor at = Cursor::after_definition(*value, kernel_.location);
    if (!producer_tiles_.can_repeat(value)) {
      Value* channel = add_channel(kernel_, Role::consumer, Role::producer, at.location());
      at.add(OpCode::send, {channel, value});
      Value* received = at.value(OpCode::receive, {channel}, value->type);
      received->type.layout = layout;
      return producers_versions_[value].emplace_back(received);
    }
    ValueMap copies;
    Op& copy = clone(*value->op, at, copies);
    copy.result()->type.layout = layout;
    for (Value*& operand : copy.operands)
      operand =
          for_producer(operand, moves_elements(copy) ? layout.through(source_map(copy)) : layout);
    return producers_versions_[value].emplace_back(copy.result());
  }

  [[nodiscard]] Value* original(Value* value) const {
    const auto found = originals_.find(value);
    return found == originals_.end() ? value : found->second;
  }

  /// Index arithmetic on a smaller tile: only that needs to change its layout.
  [[nodiscard]] bool grows_from_less(Value* value, int depth = 0) const {
    constexpr int kDeepest = 6;
    value = original(value);
    if (!held(value)) return true;
    const Op* op = value->op;
    if (op == nullptr || depth > kDeepest) return false;
    if (op->code == OpCode::broadcast && op->operands[0]->type.size() < value->type.size())
      return true;
    const bool cheap = op->has(kElementwise) || moves_elements(*op) || op->code == OpCode::reshape;
    return cheap && !is_float(value->type.dtype) &&
           std::ranges::all_of(op->operands,
                               [&](Value* operand) { return grows_from_less(operand, depth + 1); });
  }

  /// `value` in `layout`: itself, converted or recomputed, next to its definition and only once.
  Value* in_layout(Value* value, const Layout& layout, const Op& user) {
    if (!needs_layout(value->type) || value->type.layout == layout) return value;
    value = original(value);
    if (value->type.layout == layout) return value;
    for (Value* version : versions_[value]) {
      if (version->type.layout == layout) return version;
    }
    Cursor at = Cursor::after_definition(*value, user.location);
    Value* version = nullptr;
    if (grows_from_less(value)) {
      ValueMap copies;
      Op& copy = clone(*value->op, at, copies);
      set_layouts(copy, layout);
      version = copy.result();
    } else {
      version = at.value(OpCode::convert_layout, {value}, value->type);
      version->type.layout = layout;
      version->name = value->name;
      if (value->type.layout.value_or(layout).threads != layout.threads && !user.has(kWrites) &&
          value->type.size() > std::int64_t{1} << thread_bits_) {
        remarks_.add(user, "a tile changes its layout through shared memory here");
      }
    }
    originals_[version] = value;
    return versions_[value].emplace_back(version);
  }

  Kernel& kernel_;
  const Plan& plan_;
  int thread_bits_;
  Remarks& remarks_;
  passes::Alignment alignment_;
  ProducerTiles producer_tiles_;
  std::vector<Op*> ops_;
  std::unordered_map<const Value*, int> depths_;  // of the chain that recomputes a value
  std::unordered_map<const Op*, Run> runs_;
  std::unordered_map<const Value*, Values> versions_;
  std::unordered_map<const Value*, Values> producers_versions_;
  ValueMap originals_;  // of the versions
  LayoutClasses classes_;
};

}  // namespace

void assign_layouts(Kernel& kernel, const Plan& plan, Remarks& remarks) {
  Assigner(kernel, plan, remarks).run();
  passes::remove_dead_code(*kernel.body);
}

}  // namespace tilewire::cuda
