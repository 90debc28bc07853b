#include <algorithm>

#include "cuda/element_bits.h"
#include "cuda/lower/passes.h"
#include "cuda/product_layouts.h"
#include "cuda/shared_layouts.h"
#include "passes/dead_code.h"
#include "passes/flow.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

bool is_product(const Op& op) {
  return op.code == OpCode::wgmma || op.code == OpCode::warp_mma || op.code == OpCode::scalar_mma;
}

bool relabels(const Op& op) {
  return op.code == OpCode::reshape || op.code == OpCode::permute ||
         (op.code == OpCode::broadcast && op.result()->type.size() == op.operands[0]->type.size());
}

/// A load whose tile reaches nothing but products, through reshapes and permutations.
struct StagedLoad {
  Op* load = nullptr;
  std::size_t axis = 0;
  bool tma = false;
  std::vector<std::pair<Value*, LinearMap>> views;  // the load's result first, with their offsets
  Op* first_use = nullptr;                          // both in the load's region
  Op* last_use = nullptr;
  bool feeds_wgmma = false;
};

class Stager {
 public:
  Stager(Kernel& kernel, const Plan& plan, Remarks& remarks)
      : kernel_(kernel),
        plan_(plan),
        remarks_(remarks),
        alignment_(kernel),
        uses_(passes::find_uses(*kernel.body)),
        order_(*kernel.body) {}

  void run() {
    std::vector<std::vector<StagedLoad>> groups;
    for (Op* op : all_ops(*kernel_.body)) {
      if (op->code != OpCode::load || !feeds_product(op->result())) continue;
      StagedLoad staged{op};
      if (const auto obstacle = examine(staged)) {
        remarks_.add(*op, "this load goes through registers, with no pipeline: " + *obstacle);
      } else if (!groups.empty() && share_a_stage(groups.back().back(), staged)) {
        groups.back().push_back(staged);
      } else {
        groups.push_back({staged});
      }
    }
    for (const auto& group : groups) make_ring(group);
  }

 private:
  bool feeds_product(const Value* tile) {
    return std::ranges::any_of(uses_[tile], [&](const Op* user) {
      if (is_product(*user)) return user->operands[2] != tile;
      return (relabels(*user) || user->code == OpCode::convert) && feeds_product(user->result());
    });
  }

  std::optional<std::string> examine(StagedLoad& staged) {
    Op& load = *staged.load;
    if (!plan_.stage_loads) return "shared memory has no room for a ring";
    if (auto obstacle = obstacle_to_boxes(load, alignment_)) return obstacle;
    staged.axis = alignment_.contiguous_axis(load).value_or(0);
    if (auto obstacle =
            follow(staged, load.result(), Boxes(load.result()->type, staged.axis).offsets)) {
      return obstacle;
    }
    for (auto at = load.position; at != std::next(staged.last_use->position); ++at) {
      if (passes::leaves_early(**at))
        return "a break or continue lies between it and its last product";
    }
    const auto no_tma = obstacle_to_tma(load);
    staged.tma = plan_.target.hopper() && !no_tma;
    if (plan_.target.hopper() && no_tma)
      remarks_.add(load, "this load uses cp.async, not TMA: " + *no_tma);
    return std::nullopt;
  }

  std::optional<std::string> follow(StagedLoad& staged, Value* view, const LinearMap& offsets) {
    staged.views.emplace_back(view, offsets);
    for (Op* user : uses_[view]) {
      if (relabels(*user)) {
        if (auto obstacle = follow(staged, user->result(), compose(offsets, source_map(*user))))
          return obstacle;
        continue;
      }
      if (!is_product(*user) || user->operands[2] == view)
        return "its tile is also converted or computed on";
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
    if (first.first_use != second.first_use) return false;
    return std::none_of(first.load->position, second.load->position, [](const auto& op) {
      return op->has(kControl) || passes::has_side_effect(*op);
    });
  }

  void make_ring(const std::vector<StagedLoad>& group) {
    std::vector<Type> buffers;
    int tma_bytes = 0;
    bool copies = false;
    bool needs_fence = false;
    Op* last_use = group[0].last_use;
    for (const StagedLoad& staged : group) {
      const Type& tile = staged.load->result()->type;
      buffers.push_back(Type::shared(tile.dtype, tile.shape, staged.views[0].second));
      tma_bytes += staged.tma ? tile_bytes(tile) : 0;
      copies = copies || !staged.tma;
      needs_fence = needs_fence || (!staged.tma && staged.feeds_wgmma);
      if (earlier(last_use, staged.last_use)) last_use = staged.last_use;
    }

    Cursor at = Cursor::before(*group.back().load);
    Value* ring =
        Cursor::at_start(*kernel_.body, at.location()).value(OpCode::ring, {}, Type::ring());
    Op& reserve = at.add(OpCode::ring_reserve, {ring}, buffers, {{Attr::bytes, tma_bytes}});
    ring->op->attrs = {
        {Attr::bytes, stage_offsets(reserve).back()},
        {Attr::threads, (tma_bytes > 0 ? 1 : 0) + (copies ? plan_.copying_threads() : 0)}};
    for (std::size_t i = 0; i < group.size(); ++i) {
      Values operands = group[i].load->operands;
      operands.insert(operands.end(), {reserve.result(i), ring});
      at.add(group[i].tma ? OpCode::tma_load : OpCode::async_copy, operands, {},
             {{Attr::axis, group[i].axis}})
          .location = group[i].load->location;
    }
    at.add(OpCode::ring_publish, {ring});
    // Acquiring here, not at the first use, keeps the loads before the block's later writes.
    Op& acquire = at.add(OpCode::ring_acquire, {ring}, buffers);
    if (needs_fence) at.add(OpCode::fence_async);
    for (std::size_t i = 0; i < group.size(); ++i) {
      acquire.result(i)->name = group[i].load->result()->name;
      for (const auto& [view, offsets] : group[i].views) {
        const Type type = Type::shared(view->type.dtype, view->type.shape, offsets);
        Value* buffer = acquire.result(i);
        if (type != buffer->type) buffer = at.value(OpCode::shared_view, {buffer}, type);
        for (Op* user : uses_[view]) {
          if (is_product(*user)) std::ranges::replace(user->operands, view, buffer);
        }
      }
    }
    Cursor::after(*last_use).add(OpCode::ring_release, {ring});
  }

  Kernel& kernel_;
  const Plan& plan_;
  Remarks& remarks_;
  passes::Alignment alignment_;
  passes::Uses uses_;
  passes::ProgramOrder order_;
};

/// Writes an operand that is in registers to a buffer of its own.
Value* spill_to_shared(Op& product, std::size_t side, const Plan& plan) {
  Value* tile = product.operands[side];
  const std::size_t last = tile->type.shape.size() - 1;
  // Tiles are mostly contiguous along their last axis, but only 16-bit fragments can be transposed.
  const bool keeps_rows = side == 0 || product.code == OpCode::scalar_mma ||
                          (byte_width(tile->type.dtype) == 2 && tile->type.shape[last] >= 16);
  const Boxes boxes(tile->type, keeps_rows ? last : last - 1);
  // A tile from outside a loop is written once, unless shared memory is short.
  const bool hoists = plan.overlap && tile->op != nullptr && tile->op->parent != product.parent;
  Cursor at = hoists ? Cursor::after(*tile->op) : Cursor::before(product);
  Value* buffer = at.value(OpCode::shared_alloc, {},
                           Type::shared(tile->type.dtype, tile->type.shape, boxes.offsets),
                           {{Attr::bytes, tile_bytes(tile->type)}});
  at.add(OpCode::shared_store, {buffer, tile});
  if (product.code == OpCode::wgmma) at.add(OpCode::fence_async);
  return buffer;
}

void explain_unit(const Op& product, const Plan& plan, Remarks& remarks) {
  const DType dtype = product.operands[0]->type.dtype;
  if (product.code == OpCode::scalar_mma) {
    remarks.add(product,
                dtype == DType::float32 || dtype == DType::float64
                    ? "this product does not use the tensor cores, which would round its operands"
                    : "this product does not use the tensor cores: they take M from 16, N from 8 "
                      "and K from 32 bytes, and at most 256 accumulators a thread");
  } else if (product.code == OpCode::warp_mma && plan.target.hopper()) {
    remarks.add(product, "this product uses mma.sync, not WGMMA: it has fewer than 64 rows");
  }
}

}  // namespace

void lower_products(Kernel& kernel, const Plan& plan, Remarks& remarks) {
  std::vector<Op*> products = all_ops(*kernel.body);
  std::erase_if(products, [](const Op* op) { return op->code != OpCode::mma; });
  for (Op* product : products) {
    product->code = unit_for(*product, plan);
    product->attrs = {};
    explain_unit(*product, plan, remarks);
  }
  Stager(kernel, plan, remarks).run();

  for (Op* product : products) {
    const bool wgmma = product->code == OpCode::wgmma;
    for (const std::size_t side : {0, 1}) {
      const Type& type = product->operands[side]->type;
      // A 16-bit accumulator of an earlier product already has the left operand's layout.
      const bool stays =
          wgmma && side == 0 && byte_width(type.dtype) == 2 && type.size() / plan.threads <= 128;
      if (type.is_tile() && !stays) product->operands[side] = spill_to_shared(*product, side, plan);
    }
    if (!wgmma) continue;
    Op& wait = Cursor::after(*product).add(OpCode::wgmma_wait, {}, {product->result()->type});
    swap_results(*product, 0, wait, 0);
    wait.operands = {product->result(), product->operands[0], product->operands[1]};
  }
  passes::remove_dead_code(*kernel.body);
}

}  // namespace tilewire::cuda
