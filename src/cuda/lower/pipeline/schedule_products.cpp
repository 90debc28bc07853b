#include <algorithm>
#include <optional>

#include "cuda/analysis/effects.h"
#include "cuda/lower/passes.h"
#include "cuda/lower/pipeline/product_schedule.h"
#include "cuda/lower/rewriting.h"
#include "passes/flow.h"

// A loop's products are of two kinds. Some only add to a variable of the loop, so nothing waits for
// them. The others give results that the iteration needs. As far as the registers allow, the second
// kind is issued as early as its operands exist, and the first a whole iteration late, right behind
// those. The tensor cores then have work while the threads compute on the results: in attention,
// weights @ values runs beside the next softmax.
namespace tilewire::cuda {
namespace {

using namespace ir;

/// Of a thread's 232 or 255 registers, those that tiles may take while products are in flight.
constexpr int kTileRegisters = 208;

int registers_of(const Value* value) {
  const Type& type = value->type;
  return type.layout ? (type.layout->register_count() * byte_width(type.dtype) + 3) / 4 : 0;
}

bool steps_channel(const Op& op) {
  return std::ranges::any_of(
      op.operands, [](const Value* operand) { return operand->type.kind == Type::Kind::channel; });
}

/// A variable of the loop, and the operations from its old value to its new one: products that add
/// to it, and arithmetic before them.
struct Accumulation {
  std::size_t variable;
  std::vector<const Op*> ops;
};

class LoopScheduler {
 public:
  LoopScheduler(Op& loop, const Plan& plan)
      : loop_(loop), body_(loop.region()), plan_(plan), uses_(passes::find_uses(body_)) {}

  void run() {
    const std::size_t first = loop_.code == OpCode::for_ ? 1 : 0;
    for (std::size_t i = first; i < body_.arguments.size(); ++i) {
      registers_ += registers_of(body_.argument(i));
      if (auto found = accumulation(i - first, body_.argument(i))) accumulations_.push_back(*found);
    }
    std::vector<Op*> needed;
    int largest = 0;
    for (const auto& op : body_.ops) {
      if (!is_async_product(*op) || accumulates(*op)) continue;
      needed.push_back(op.get());
      largest = std::max(largest, registers_of(op->result()));
    }
    if (needed.empty()) return;
    registers_ += largest;
    for (std::size_t i = 1; plan_.hoist && i < needed.size(); ++i)
      hoist(*needed[i], *needed[i - 1]);
    if (plan_.skew && can_skew()) lag_behind(*needed.back());
  }

 private:
  std::optional<Accumulation> accumulation(std::size_t variable, const Value* old_value) {
    const Op& end = body_.terminator();
    if (end.code != OpCode::continue_) return std::nullopt;
    const Value* new_value = end.operands[variable];
    if (new_value->op == nullptr || !is_async_product(*new_value->op)) return std::nullopt;
    Accumulation found{variable};
    for (const Value* sum = old_value; sum != new_value; sum = found.ops.back()->result()) {
      std::vector<Op*> users = uses_[sum];
      std::erase_if(users, [&](Op* user) { return passes::is_on_exit_from(body_, *user); });
      if (users.size() != 1 || users[0]->parent != &body_) return std::nullopt;
      const Op& user = *users[0];
      if (is_async_product(user) ? user.operands[2] != sum
                                 : !user.has(kPure) || !user.regions.empty()) {
        return std::nullopt;
      }
      found.ops.push_back(&user);
    }
    return uses_[new_value].size() == 1 ? std::optional(found) : std::nullopt;
  }

  [[nodiscard]] bool accumulates(const Op& product) const {
    return std::ranges::any_of(accumulations_, [&](const Accumulation& each) {
      return std::ranges::count(each.ops, &product) > 0;
    });
  }

  /// Moves `product`, with the loads and the arithmetic that it depends on, right behind `earlier`.
  void hoist(Op& product, Op& earlier) {
    if (registers_ + registers_of(product.result()) > kTileRegisters) return;
    std::vector<Op*> moved{&product};
    std::unordered_set<const Value*> inputs(product.operands.begin(), product.operands.end());
    const auto is_input = [&](const Value* value) { return inputs.contains(value); };
    for (auto at = std::prev(product.position); at != std::prev(earlier.position); --at) {
      Op& op = **at;
      const bool feeds =
          std::ranges::any_of(op.results, [&](const auto& x) { return is_input(x.get()); }) ||
          (steps_channel(op) && op.code != OpCode::consumer_release &&
           std::ranges::any_of(op.operands, [&](const Value* operand) {
             return operand->type.kind == Type::Kind::channel && is_input(operand);
           }));
      if (!feeds) {
        if (!loads_may_pass(op)) return;
        continue;
      }
      if (!op.regions.empty() || !(op.has(kPure) || steps_channel(op))) return;
      // The fence that a stage of `cp.async` needs belongs to its wait.
      Op& next = **std::next(at);
      if (op.code == OpCode::consumer_wait && next.code == OpCode::fence_async)
        moved.push_back(&next);
      moved.push_back(&op);
      inputs.insert(op.operands.begin(), op.operands.end());
    }
    Op* place = &earlier;
    while ((*std::next(place->position))->code == OpCode::consumer_release)
      place = std::next(place->position)->get();
    move_behind(*place, {moved.rbegin(), moved.rend()});
    registers_ += registers_of(product.result());
  }

  [[nodiscard]] bool can_skew() const {
    return loop_.code == OpCode::for_ && passes::counts_upward(loop_) &&
           std::ranges::none_of(body_.ops, [](const auto& op) {
             return op->has(kControl) && (holds_async_product(*op) || passes::leaves_early(*op));
           });
  }

  void lag_behind(const Op& anchor) {
    const passes::ProgramOrder order(body_);
    std::ranges::sort(accumulations_, std::greater{},
                      [&](const Accumulation& each) { return order.index(*each.ops.back()); });
    Skew skew{&anchor};
    for (const Accumulation& each : accumulations_) {
      const auto must_stay = [&](const Op* op) {
        return is_async_product(*op) &&
               (order.index(*op) < order.index(anchor) || is_scratch_of(op->operands[0], body_) ||
                is_scratch_of(op->operands[1], body_));
      };
      if (std::ranges::any_of(each.ops, must_stay)) break;
      const Skew longer = with(each, skew);
      int registers = registers_;
      for (const Value* value : longer.crossing()) registers += registers_of(value);
      // The other sums' left operands are made while this one's waits.
      for (const Accumulation& other : accumulations_) {
        const Op* product = other.ops.back();
        if (!longer.second.contains(product)) registers += registers_of(product->operands[0]);
      }
      if (registers > kTileRegisters) break;
      skew = longer;
    }
    if (skew.sums.empty()) return;
    skew.ping_pong_from = ping_pong_start(skew);
    skew_loop(loop_, skew);
  }

  Skew with(const Accumulation& accumulation, Skew skew) {
    skew.sums.push_back(accumulation.variable);
    skew.second.insert(accumulation.ops.begin(), accumulation.ops.end());
    const auto is_second = [&](const Op* op) { return skew.second.contains(op); };
    for (auto at = body_.ops.rbegin(); at != body_.ops.rend(); ++at) {
      const Op& op = **at;
      // A broadcast comes along, since less then crosses the back edge.
      const bool spreads = op.code == OpCode::broadcast || op.code == OpCode::constant;
      const bool frees_operand =
          op.code == OpCode::consumer_release &&
          std::ranges::any_of(accumulation.ops, [&](const Op* step) {
            return is_async_product(*step) && reads_channel(*step, op.operands[0]);
          });
      if (frees_operand || (spreads && std::ranges::all_of(uses_[op.result()], is_second)))
        skew.second.insert(&op);
    }
    return skew;
  }

  /// The first of the products that are issued together. A barrier of both warpgroups must not come
  /// among them, and an exchange between layouts needs one.
  [[nodiscard]] const Op* ping_pong_start(const Skew& skew) const {
    const auto exchanges = [](const Op* op) { return op->code == OpCode::convert_layout; };
    const auto has_scratch = [](const Op* op) {
      return std::ranges::any_of(op->operands, [](const Value* operand) {
        return operand->op != nullptr && operand->op->code == OpCode::shared_alloc;
      });
    };
    if (!plan_.ping_pong || plan_.threads != 2 * kWarpgroup || has_scratch(skew.anchor) ||
        std::ranges::any_of(skew.second, exchanges) ||
        std::ranges::any_of(skew.second, has_scratch)) {
      return nullptr;
    }
    const Op* first = skew.anchor;
    for (auto at = std::make_reverse_iterator(first->position); at != body_.ops.rend(); ++at) {
      const Op& op = **at;
      if (is_async_product(op) && !has_scratch(&op)) {
        first = &op;
      } else if (!steps_channel(op) &&
                 !(op.has(kPure) && std::ranges::all_of(op.operands, is_single))) {
        break;
      }
    }
    return first;
  }

  Op& loop_;
  Region& body_;
  const Plan& plan_;
  passes::Uses uses_;
  std::vector<Accumulation> accumulations_;
  int registers_ = 0;  // that tiles take while the products run
};

}  // namespace

Value* channel_of(const Value* operand) {
  if (operand->type.is_tile()) return nullptr;
  const Op& source = operand->op != nullptr ? *operand->op : *operand->region->parent;
  if (source.code == OpCode::shared_view) return channel_of(source.operands[0]);
  // A skewed loop carries a stage from one iteration to the next.
  for (std::size_t i = 0; source.code == OpCode::for_ && i < source.results.size(); ++i) {
    if (operand == source.result(i) || operand == source.region().argument(i + 1))
      return channel_of(source.operands[i + 3]);
  }
  return source.code == OpCode::consumer_wait ? source.operands[0] : nullptr;
}

void schedule_products(Kernel& kernel, const Plan& plan, Remarks& remarks) {
  std::vector<Op*> loops = all_ops(*kernel.body);
  std::erase_if(loops, [](const Op* op) { return !passes::is_loop(*op); });
  // Loads that share a channel must be read in their order.
  const bool reorders = plan.overlap && !plan.slices_operands;
  // Skewing a loop copies those within it, so they go first.
  for (auto loop = loops.rbegin(); reorders && loop != loops.rend(); ++loop) {
    if (holds_async_product(**loop)) LoopScheduler(**loop, plan).run();
  }
  place_product_waits(kernel, plan, remarks);
}

}  // namespace tilewire::cuda
