#include <algorithm>
#include <deque>
#include <optional>

#include "cuda/analysis/effects.h"
#include "cuda/lower/pipeline/product_schedule.h"
#include "passes/flow.h"

// Products complete in the order of their issue, and a wait says how many of the newest may stay in
// flight. So this walks each region with the queue of those in flight, and retires the oldest when
// an operation needs one. What is left at a loop's end stays in flight over the back edge, if it
// touches no register but its own sum.
namespace tilewire::cuda {
namespace {

using namespace ir;

struct InFlight {
  const Op* product;
  Value* sum;       // null once a later product adds to it
  Values releases;  // the channels whose oldest stage is free once it is done
};

struct Queue {
  std::deque<InFlight> products;
  /// For those of the last iteration: whether there was one that left them in flight.
  Value* condition = nullptr;
};

void release(Cursor& at, const Values& channels, Value* condition) {
  if (channels.empty()) return;
  if (condition == nullptr) {
    for (Value* channel : channels) at.add(OpCode::consumer_release, {channel});
    return;
  }
  Op& branch = at.add(OpCode::if_, {condition});
  Cursor then = Cursor::at_end(branch.add_region(), at.location());
  release(then, channels, nullptr);
  then.add(OpCode::yield);
  Cursor::at_end(branch.add_region(), at.location()).add(OpCode::yield);
}

void replace_later_uses(const Op& from, const ValueMap& replacements) {
  for (auto at = std::next(from.position); at != from.parent->ops.end(); ++at) {
    for (Value*& operand : (*at)->operands) {
      if (const auto found = replacements.find(operand); found != replacements.end())
        operand = found->second;
    }
    for (const auto& region : (*at)->regions) replace_uses(*region, replacements);
  }
}

/// Gives a loop a bool that is true where the last iteration ran to the end of the body.
Value* add_completion_flag(Op& loop) {
  const Type type = Type::scalar(DType::bool_);
  Cursor before = Cursor::before(loop);
  Value* no = before.constant(type, 0);
  Value* yes = before.constant(type, 1);
  loop.operands.push_back(no);
  const bool counted = loop.code == OpCode::for_;
  if (counted) loop.add_result(type)->name = "in_flight";
  walk(loop.region(), [&](Op& op) {
    const bool carries = op.code == OpCode::continue_ || (counted && op.code == OpCode::break_);
    if (carries && target_of(op) == &loop)
      op.operands.push_back(op.parent == &loop.region() ? yes : no);
  });
  return loop.region().add_argument(type, "in_flight");
}

class WaitPlacer {
 public:
  WaitPlacer(Kernel& kernel, const Plan& plan, Remarks& remarks)
      : defers_(plan.overlap && plan.defer_waits),
        remarks_(remarks),
        uses_(passes::find_uses(*kernel.body)) {}

  void visit(Region& region) {
    Queue queue;
    const Op* first = nullptr;
    bool overlaps = false;
    std::vector<Op*> ops;
    for (const auto& op : region.ops) ops.push_back(op.get());
    for (Op* op : ops) {
      if (op->has(kTerminator) || defers_release(*op, queue)) continue;
      prepare_for(*op, queue);
      for (const auto& inner : op->regions) visit(*inner);
      if (!is_async_product(*op)) continue;
      if (first == nullptr) first = op;
      take_sum(*op, queue);
      overlaps = overlaps || std::ranges::any_of(queue.products, &InFlight::sum);
      queue.products.push_back({op, op->result()});
      if (!defers_) retire_all(Cursor::after(*op), queue);
    }
    if (!defers_ || region.terminator().code != OpCode::continue_ ||
        !passes::is_loop(*region.parent)) {
      return retire_all(Cursor::before(region.terminator()), queue);
    }
    const char* obstacle = end_iteration(*region.parent, queue);
    if (first != nullptr && obstacle != nullptr && !overlaps)
      remarks_.add(*first,
                   std::string("this loop's WGMMAs do not overlap each other: ") + obstacle);
  }

 private:
  static bool defers_release(Op& op, Queue& queue) {
    if (op.code != OpCode::consumer_release) return false;
    const auto reader = std::find_if(
        queue.products.rbegin(), queue.products.rend(),
        [&](const InFlight& each) { return reads_channel(*each.product, op.operands[0]); });
    if (reader == queue.products.rend()) return false;
    reader->releases.push_back(op.operands[0]);
    op.erase();
    return true;
  }

  /// Whether `product` can be issued while `earlier` is in flight, and go on with its sum.
  bool chains(const Op& product, const InFlight& earlier) {
    return is_async_product(product) && product.operands[2] == earlier.sum &&
           passes::is_last_use(product, earlier.sum, uses_[earlier.sum]) &&
           byte_width(product.operands[0]->type.dtype) ==
               byte_width(earlier.product->operands[0]->type.dtype);
  }

  void take_sum(const Op& product, Queue& queue) {
    const Value* old_sum = product.operands[2];
    for (InFlight& earlier : queue.products) {
      if (earlier.sum == old_sum) earlier.sum = nullptr;
    }
    if (passes::is_last_use(product, old_sum, uses_[old_sum]))
      storage_[product.result()] = storage_of(old_sum);
  }

  /// The value in whose registers a sum is updated in place.
  const Value* storage_of(const Value* sum) const {
    const auto found = storage_.find(sum);
    return found == storage_.end() ? sum : found->second;
  }

  /// Whether `op` gives the next iteration's value of the register operand that `product` reads.
  static bool overwrites_operand(const Op& op, const Op& product) {
    if (op.results.size() != 1 || !product.operands[0]->type.is_tile()) return false;
    return std::ranges::any_of(passes::flows_from(op.parent->terminator()), [&](const auto& flow) {
      return flow.from() == op.result() && flow.to == product.operands[0];
    });
  }

  bool needs(Op& op, const InFlight& earlier) {
    const auto reads_sum = [&](const Op& inner) {
      return std::ranges::count(inner.operands, earlier.sum) > 0;
    };
    // A release frees the oldest stage, so none may overtake those that are put off.
    const auto uses_held_channel = [&](const Op& inner) {
      return !inner.operands.empty() && std::ranges::count(earlier.releases, inner.operands[0]) > 0;
    };
    const Op& product = *earlier.product;
    if (op.code == OpCode::consumer_release) return uses_held_channel(op);
    if (reads_sum(op)) return !chains(op, earlier);
    // The next scratch can then have the same bytes.
    if (op.code == OpCode::shared_alloc) {
      return is_scratch_of(product.operands[0], *op.parent) ||
             is_scratch_of(product.operands[1], *op.parent);
    }
    return overwrites_operand(op, product) ||
           std::ranges::any_of(op.regions, [&](const auto& region) {
             if (passes::is_exit(*region)) return false;
             const auto leaves = [](const auto& inner) { return passes::leaves_early(*inner); };
             return contains_if(*region, reads_sum) || contains_if(*region, uses_held_channel) ||
                    contains_if(*region, is_async_product) ||
                    (op.code == OpCode::if_ && std::ranges::any_of(region->ops, leaves));
           });
  }

  /// Retires what `op` needs. Where it leaves the loop's iteration, that path alone waits for all.
  void prepare_for(Op& op, Queue& queue) {
    std::size_t count = queue.products.size();
    // Beside the stage that it waits for, the role holds at most one more of that channel.
    std::int64_t held = 0;
    for (; count > 0 && !needs(op, queue.products[count - 1]); --count) {
      if (op.code != OpCode::consumer_wait) continue;
      held += std::ranges::count(queue.products[count - 1].releases, op.operands[0]);
      if (held > 1) break;
      if (held == 1) op.operands[0]->op->attrs.set({Attr::late_release, true});
    }
    retire(Cursor::before(op), queue, count, queue.products.size() - count);
    for (const auto& region : op.regions) {
      Queue copy = queue;
      if (passes::is_exit(*region)) retire_all(Cursor::at_start(*region, op.location), copy);
    }
  }

  void retire_all(Cursor at, Queue& queue) {
    retire(std::move(at), queue, queue.products.size(), 0);
  }

  void retire(Cursor at, Queue& queue, std::size_t count, std::size_t pending) {
    if (count == 0) return;
    at.set_location(queue.products[count - 1].product->location);
    Op& wait = at.add(OpCode::wgmma_wait, {}, {}, {{Attr::pending, pending}});
    Values scratch;
    Values channels;
    ValueMap complete;
    for (; count > 0; --count, queue.products.pop_front()) {
      const auto& [product, sum, releases] = queue.products.front();
      channels.insert(channels.end(), releases.begin(), releases.end());
      for (Value* operand : {product->operands[0], product->operands[1]}) {
        if (operand->op != nullptr && operand->op->code == OpCode::shared_alloc)
          scratch.push_back(operand);
      }
      if (sum == nullptr) continue;
      wait.operands.push_back(sum);
      Value* result = complete[sum] = wait.add_result(sum->type);
      result->name = sum->name;
      storage_[result] = storage_of(sum);
      uses_[result] = uses_[sum];
    }
    wait.operands.insert(wait.operands.end(), scratch.begin(), scratch.end());
    replace_later_uses(wait, complete);
    release(at, channels, queue.condition);
  }

  /// The loop's variable that a sum is, from one iteration to the next; none if it is no such.
  std::optional<std::size_t> variable_of(const Value* sum, const Op& loop) {
    const Values& carried = loop.region().terminator().operands;
    const std::size_t i = std::ranges::find(carried, sum) - carried.begin();
    if (i == carried.size() || std::ranges::count(carried, sum) > 1) return std::nullopt;
    return storage_of(sum) == argument_of(loop, i) ? std::optional(i) : std::nullopt;
  }

  static Value* argument_of(const Op& loop, std::size_t variable) {
    return loop.region().argument(loop.code == OpCode::for_ ? variable + 1 : variable);
  }

  const char* obstacle_to_carrying(const InFlight& each, const Op& loop) {
    for (const Value* operand : {each.product->operands[0], each.product->operands[1]}) {
      if (operand->type.is_tile() || is_scratch_of(operand, loop.region()))
        return "an operand goes through registers";
      // It is an iteration late already, and a third stage would be held.
      if (operand->region == &loop.region()) return kResultNeeded;
    }
    return each.sum != nullptr && !variable_of(each.sum, loop) ? kResultNeeded : nullptr;
  }

  /// Returns why nothing stays in flight over the back edge, or null if something does.
  const char* end_iteration(Op& loop, Queue& queue) {
    const char* obstacle = nullptr;
    std::size_t count = queue.products.size();
    while (count > 0 && obstacle == nullptr) {
      obstacle = obstacle_to_carrying(queue.products[count - 1], loop);
      if (obstacle == nullptr) --count;
    }
    retire(Cursor::before(loop.region().terminator()), queue, count, queue.products.size() - count);
    if (queue.products.empty()) return obstacle != nullptr ? obstacle : kResultNeeded;

    Queue next = queue;
    next.condition = add_completion_flag(loop);
    for (std::size_t i = 0; i < queue.products.size(); ++i) {
      InFlight& each = queue.products[i];
      if (each.sum == nullptr) continue;
      const std::size_t variable = variable_of(each.sum, loop).value_or(0);
      next.products[i].sum = argument_of(loop, variable);
      if (loop.code == OpCode::for_) each.sum = loop.result(variable);
    }
    begin_iteration(loop.region(), next);
    // Any other loop ends by a `break`, which has waited.
    if (loop.code != OpCode::for_) return nullptr;
    queue.condition = loop.results.back().get();
    retire_all(Cursor::after(loop), queue);
    return nullptr;
  }

  /// The last iteration's products are retired behind this one's first, unless needed before.
  void begin_iteration(Region& body, Queue& queue) {
    for (auto at = body.ops.begin(); !queue.products.empty(); ++at) {
      Op& op = **at;
      prepare_for(op, queue);
      if (!is_async_product(op)) continue;
      take_sum(op, queue);
      retire(Cursor::after(op), queue, queue.products.size(), 1);
    }
  }

  static constexpr const char* kResultNeeded = "the loop does more with a product than add to it";

  bool defers_;
  Remarks& remarks_;
  passes::Uses uses_;
  std::unordered_map<const Value*, const Value*> storage_;
};

}  // namespace

void place_product_waits(Kernel& kernel, const Plan& plan, Remarks& remarks) {
  WaitPlacer(kernel, plan, remarks).visit(*kernel.body);
}

}  // namespace tilewire::cuda
