#include <algorithm>
#include <unordered_set>

#include "cuda/lower/effects.h"
#include "cuda/lower/passes.h"
#include "passes/flow.h"

// A body is cut into its head and its tail: the last product, with what only serves that. The
// rotated loop runs the tail of one iteration inside the head of the next:
//
//     head(0)
//     for j in 1..n:  head(j) up to its product | start tail(j - 1) | rest of head(j) | await tail
//     tail(n - 1)
//
// In attention the tail is weights @ values, which then runs while the next softmax is computed.
namespace tilewire::cuda {
namespace {

using namespace ir;

class Rotation {
 public:
  Rotation(Op& loop, const Plan& plan)
      : loop_(loop), body_(loop.region()), plan_(plan), uses_(passes::find_uses(body_)) {}

  bool run() {
    if (!find_products() || !find_tail()) return false;
    Cursor before = Cursor::before(loop_);
    Op& branch = before.add(
        OpCode::if_, {before.value(OpCode::compare, {loop_.operands[0], loop_.operands[1]},
                                   Type::scalar(DType::bool_), {{Attr::compare, Compare::lt}})});
    Cursor then = Cursor::at_end(branch.add_region(), loop_.location);
    write_iterations(then);
    Cursor::at_end(branch.add_region(), loop_.location).add(OpCode::yield, initial_values());
    for (std::size_t i = 0; i < loop_.results.size(); ++i) {
      branch.add_result(loop_.result(i)->type);
      swap_results(loop_, i, branch, i);
    }
    loop_.erase();
    return true;
  }

 private:
  [[nodiscard]] Values initial_values() const {
    return {loop_.operands.begin() + 3, loop_.operands.end()};
  }

  [[nodiscard]] bool is_inside(const Value* value) const {
    return passes::home_of(value) == &body_;
  }

  static bool is_scratch(const Value* operand) {
    return operand->op != nullptr && operand->op->code == OpCode::shared_alloc;
  }

  bool find_products() {
    const Op* step = loop_.operands[2]->op;
    if (step == nullptr || step->code != OpCode::constant || step->attrs.get(Attr::value) != 1 ||
        body_.terminator().code != OpCode::continue_) {
      return false;
    }
    for (const auto& op : body_.ops) {
      const bool nests = std::ranges::any_of(
          op->regions, [](const auto& region) { return contains(*region, OpCode::wgmma); });
      if (nests || (op.get() != &body_.terminator() && passes::leaves_early(*op))) return false;
      if (op->code == OpCode::wgmma) anchor_ = std::exchange(last_, op.get());
    }
    return anchor_ != nullptr && std::ranges::none_of(last_->operands, [&](const Value* operand) {
             return is_scratch(operand) && is_inside(operand);
           });
  }

  bool find_tail() {
    wait_ = std::next(last_->position)->get();
    const Values& carried = body_.terminator().operands;
    sum_ = std::ranges::find(carried, wait_->result()) - carried.begin();
    if (sum_ == carried.size() || uses_[wait_->result()].size() != 1) return false;

    std::unordered_set<const Value*> sums{body_.argument(sum_ + 1)};
    for (const auto& op : body_.ops) {
      const bool on_sum = std::ranges::any_of(
          op->operands, [&](const Value* operand) { return sums.contains(operand); });
      if (on_sum && op->results.size() == 1) sums.insert(op->result());
    }
    tail_ = {last_, wait_};
    for (auto at = std::next(wait_->position); (*at)->code == OpCode::ring_release; ++at)
      tail_.insert(at->get());
    const auto serves_tail = [&](const Value* value) {
      return std::ranges::all_of(uses_[value],
                                 [&](const Op* user) { return tail_.contains(user); });
    };
    // A broadcast comes along, since less then crosses the back edge.
    for (auto at = std::make_reverse_iterator(last_->position); at != body_.ops.rend(); ++at) {
      const Op& op = **at;
      if (!op.has(kPure) || !op.regions.empty() || op.results.size() != 1) continue;
      const bool joins =
          sums.contains(op.result()) || op.code == OpCode::broadcast || op.code == OpCode::constant;
      if (joins && serves_tail(op.result())) tail_.insert(&op);
    }
    if (!serves_tail(body_.argument(sum_ + 1))) return false;
    const Value* left = last_->operands[0];
    if (is_inside(left) && left->type.is_tile() && left->op != nullptr && left->op->has(kPure) &&
        !tail_.contains(left->op) && serves_tail(left)) {
      factor_ = left->op;
    }

    for (const auto& op : body_.ops) {
      for (Value* operand : tail_.contains(op.get()) ? op->operands : Values{}) {
        const bool from_head = is_inside(operand) && !tail_.contains(operand->op) &&
                               operand != body_.argument(sum_ + 1);
        if (from_head && std::ranges::count(crossing_, operand) == 0) crossing_.push_back(operand);
      }
    }
    return true;
  }

  /// The head's copies of the loop's variables, given a counter and the carried values.
  [[nodiscard]] ValueMap for_head(Value* counter, const Values& carried) const {
    ValueMap copies{{body_.argument(0), counter}};
    for (std::size_t i = 0; i < loop_.results.size(); ++i)
      copies[body_.argument(i + 1)] = carried[i];
    return copies;
  }

  [[nodiscard]] ValueMap for_tail(const Values& carried) const {
    ValueMap copies{{body_.argument(sum_ + 1), carried[sum_]}};
    for (std::size_t i = 0; i < crossing_.size(); ++i)
      copies[crossing_[i]] = carried[loop_.results.size() + i];
    return copies;
  }

  /// What goes round the rotated loop: the old variables, then what the tail needs of the head.
  [[nodiscard]] Values to_carry(const ValueMap& head, Value* sum) const {
    Values carried = body_.terminator().operands;
    carried.insert(carried.end(), crossing_.begin(), crossing_.end());
    for (Value*& value : carried) {
      if (const auto copy = head.find(value); copy != head.end()) value = copy->second;
    }
    carried[sum_] = sum;
    return carried;
  }

  template <class Wanted>
  void copy_ops(Cursor& at, ValueMap& copies, Wanted wanted) const {
    for (const auto& op : body_.ops) {
      if (!op->has(kTerminator) && wanted(*op)) clone(*op, at, copies);
    }
  }

  void write_iterations(Cursor& at) {
    Value* start = loop_.operands[0];
    ValueMap first = for_head(start, initial_values());
    copy_ops(at, first, [&](const Op& op) { return !tail_.contains(&op); });

    const Values initial = to_carry(first, initial_values()[sum_]);
    Values operands{at.value(OpCode::add, {start, loop_.operands[2]}, start->type),
                    loop_.operands[1], loop_.operands[2]};
    operands.insert(operands.end(), initial.begin(), initial.end());
    Op& rotated = at.add(OpCode::for_, operands);
    Region& body = rotated.add_region();
    Value* counter = body.add_argument(start->type, body_.argument(0)->name);
    Values carried;
    Values results;
    for (const Value* value : initial) {
      carried.push_back(body.add_argument(value->type, value->name));
      results.push_back(rotated.add_result(value->type));
    }
    write_body(Cursor::at_end(body, loop_.location), counter, carried);

    ValueMap last = for_tail(results);
    copy_ops(at, last, [&](const Op& op) { return tail_.contains(&op); });
    results[sum_] = last.at(wait_->result());
    results.resize(loop_.results.size());
    at.add(OpCode::yield, results);
  }

  void write_body(Cursor at, Value* counter, const Values& carried) {
    ValueMap head = for_head(counter, carried);
    ValueMap tail = for_tail(carried);
    // A barrier of both warpgroups must not come within a turn. Scratch and exchanges need those.
    const bool turns = plan_.take_turns && plan_.threads == 2 * kWarpgroup &&
                       std::ranges::none_of(anchor_->operands, is_scratch) &&
                       std::ranges::none_of(last_->operands, is_scratch) &&
                       std::ranges::none_of(
                           tail_, [](const Op* op) { return op->code == OpCode::convert_layout; });
    for (const auto& op : body_.ops) {
      if (op->has(kTerminator) || tail_.contains(op.get()) || op.get() == factor_) continue;
      if (op.get() == anchor_ && turns) at.add(OpCode::take_turn);
      Op& copy = clone(*op, at, head);
      if (op->position == std::next(anchor_->position)) copy.attrs.set({Attr::pending, 1});
      if (op.get() != anchor_) continue;
      copy_ops(at, tail, [&](const Op& late) {
        return tail_.contains(&late) && (late.has(kPure) || &late == last_);
      });
      if (turns) at.add(OpCode::pass_turn);
    }
    copy_ops(at, tail,
             [&](const Op& op) { return tail_.contains(&op) && !op.has(kPure) && &op != last_; });
    // Only now are the registers free that the product read it from.
    if (factor_ != nullptr) clone(*factor_, at, head);
    at.add(OpCode::continue_, to_carry(head, tail.at(wait_->result())));
    for (const Op* op : tail_) {
      if (op->code == OpCode::ring_release)
        op->operands[0]->op->attrs.set({Attr::late_release, true});
    }
  }

  Op& loop_;
  Region& body_;
  const Plan& plan_;
  passes::Uses uses_;
  Op* anchor_ = nullptr;  // the head's last product
  Op* last_ = nullptr;
  Op* wait_ = nullptr;   // for the last
  std::size_t sum_ = 0;  // the variable that the last accumulates in
  std::unordered_set<const Op*> tail_;
  const Op* factor_ = nullptr;  // the end of the head, if that gives the last's left operand
  Values crossing_;             // from the head to the tail
};

}  // namespace

bool rotate_last_product(Op& loop, const Plan& plan) { return Rotation(loop, plan).run(); }

}  // namespace tilewire::cuda
