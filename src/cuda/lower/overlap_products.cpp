#include <algorithm>

#include "cuda/lower/effects.h"
#include "cuda/lower/passes.h"
#include "passes/flow.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

/// The WGMMAs of one loop's body.
class Overlap {
 public:
  Overlap(Op& loop, const passes::Uses& uses) : loop_(loop), body_(loop.region()), uses_(uses) {
    for (const auto& op : body_.ops) {
      if (op->code == OpCode::wgmma) products_.push_back(op.get());
    }
  }

  void run(const Plan& plan, Remarks& remarks) {
    if (products_.empty()) return;
    const char* reason = obstacle();
    if (reason == nullptr) return rewrite();
    if (plan.rotate && rotate_last_product(loop_, plan)) return;
    remarks.add(*products_[0],
                std::string("each product of this loop is awaited at once: ") + reason);
  }

 private:
  [[nodiscard]] Op* only_user(const Value* value) const {
    const auto found = uses_.find(value);
    return found != uses_.end() && found->second.size() == 1 ? found->second[0] : nullptr;
  }

  const char* obstacle() {
    for (const auto& op : body_.ops) {
      if (op.get() == &body_.terminator() ? op->code != OpCode::continue_
                                          : passes::leaves_early(*op)) {
        return "the loop has a break or continue";
      }
      for (const auto& region : op->regions) {
        if (contains(*region, OpCode::wgmma)) return "a branch or an inner loop has a product too";
      }
    }
    std::size_t chained = 0;
    for (std::size_t i = 0; i < loop_.results.size(); ++i) {
      const Value* sum = body_.argument(i + 1);
      std::size_t links = 0;
      for (Op* next = only_user(sum);
           std::ranges::count(products_, next) == 1 && next->operands[2] == sum;
           next = only_user(sum), ++links) {
        sum = only_user(next->result())->result();
      }
      if (links == 0 || only_user(sum) == nullptr || body_.terminator().operands[i] != sum)
        continue;
      carried_.push_back(i);
      chained += links;
    }
    if (chained != products_.size()) return "the loop does more with a product than add to it";
    for (const Op* product : products_) {
      for (Value* operand : {product->operands[0], product->operands[1]}) {
        const bool inside = passes::home_of(operand) == &body_;
        if (!inside) held_.push_back(operand);
        if (inside && (operand->type.is_tile() || operand->op->code == OpCode::shared_alloc)) {
          return "an operand goes through registers";
        }
      }
    }
    return nullptr;
  }

  void rewrite() {
    Values rings;
    ValueMap unawaited;
    std::vector<Op*> dropped;
    for (auto at = products_[0]->position; at != body_.ops.end(); ++at) {
      Op& op = **at;
      if (op.code == OpCode::ring_release) rings.push_back(op.operands[0]);
      if (op.code == OpCode::wgmma_wait) unawaited[op.result()] = op.operands[0];
      if (op.code == OpCode::ring_release || op.code == OpCode::wgmma_wait) dropped.push_back(&op);
    }
    replace_uses(body_, unawaited);
    for (Op* op : dropped) op->erase();
    for (Value* ring : rings) ring->op->attrs.set({Attr::late_release, true});

    // Once one product is issued and all before it are done, the last iteration's stages are free.
    Value* start = loop_.operands[0];
    Cursor inside = Cursor::after(*products_[0]);
    inside.add(OpCode::wgmma_wait, {}, {}, {{Attr::pending, 1}});
    release_if(inside, compare(inside, body_.argument(0), Compare::ne, start), rings);

    Cursor after = Cursor::after(loop_);
    Op& wait = after.add(OpCode::wgmma_wait);
    for (const std::size_t i : carried_) {
      wait.add_result(loop_.result(i)->type);
      swap_results(loop_, i, wait, wait.operands.size());
      wait.operands.push_back(loop_.result(i));
    }
    wait.operands.insert(wait.operands.end(), held_.begin(), held_.end());
    release_if(after, has_iterations(after), rings);
  }

  Value* has_iterations(Cursor& at) const {
    Value* below_stop = compare(at, loop_.operands[0], Compare::lt, loop_.operands[1]);
    if (passes::counts_upward(loop_)) return below_stop;
    const auto heads_for_stop = [&](Value* side, Compare sign) {
      Value* step = loop_.operands[2];
      return at.value(OpCode::bit_and, {side, compare(at, step, sign, at.constant(step->type, 0))},
                      side->type);
    };
    Value* above_stop = compare(at, loop_.operands[0], Compare::gt, loop_.operands[1]);
    return at.value(
        OpCode::bit_or,
        {heads_for_stop(below_stop, Compare::gt), heads_for_stop(above_stop, Compare::lt)},
        below_stop->type);
  }

  static Value* compare(Cursor& at, Value* x, Compare how, Value* y) {
    return at.value(OpCode::compare, {x, y}, Type::scalar(DType::bool_), {{Attr::compare, how}});
  }

  static void release_if(Cursor& at, Value* condition, const Values& rings) {
    Op& branch = at.add(OpCode::if_, {condition});
    Cursor then = Cursor::at_end(branch.add_region(), at.location());
    for (Value* ring : rings) then.add(OpCode::ring_release, {ring});
    then.add(OpCode::yield);
    Cursor::at_end(branch.add_region(), at.location()).add(OpCode::yield);
  }

  Op& loop_;
  Region& body_;
  const passes::Uses& uses_;
  std::vector<Op*> products_;
  std::vector<std::size_t> carried_;  // the loop's results that are accumulators
  Values held_;                       // operands from outside the loop
};

}  // namespace

void overlap_products(Kernel& kernel, const Plan& plan, Remarks& remarks) {
  if (!plan.overlap) return;
  std::vector<Op*> loops = all_ops(*kernel.body);
  std::erase_if(loops, [](const Op* op) {
    return op->code != OpCode::for_ || !contains(op->region(), OpCode::wgmma);
  });
  for (Op* loop : loops) {
    const passes::Uses uses = passes::find_uses(loop->region());
    Overlap(*loop, uses).run(plan, remarks);
  }
}

}  // namespace tilewire::cuda
