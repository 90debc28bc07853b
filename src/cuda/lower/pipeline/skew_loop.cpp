#include <algorithm>

#include "cuda/analysis/effects.h"
#include "cuda/lower/pipeline/product_schedule.h"
#include "cuda/lower/rewriting.h"
#include "passes/flow.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

class Skewer {
 public:
  Skewer(Op& loop, const Skew& skew)
      : loop_(loop), body_(loop.region()), skew_(skew), crossing_(skew.crossing()) {
    passes::Uses uses = passes::find_uses(body_);
    for (const Op* op : skew.second) {
      if (op->code == OpCode::consumer_release)
        op->operands[0]->op->attrs.set({Attr::late_release, true});
      const Value* left = is_async_product(*op) ? op->operands[0] : nullptr;
      if (std::ranges::count(crossing_, left) > 0 && left->type.is_tile() && left->op != nullptr &&
          left->op->has(kPure) && left->op->results.size() == 1 && uses[left].size() == 1) {
        factors_.insert(left->op);
      }
    }
  }

  void run() {
    Cursor before = Cursor::before(loop_);
    Op& branch = before.add(OpCode::if_, {is_below(before, loop_.operands[0], loop_.operands[1])});
    Cursor then = Cursor::at_end(branch.add_region(), loop_.location);
    write_iterations(then);
    Cursor::at_end(branch.add_region(), loop_.location).add(OpCode::yield, initial_values());
    for (std::size_t i = 0; i < loop_.results.size(); ++i) {
      branch.add_result(loop_.result(i)->type);
      swap_results(loop_, i, branch, i);
    }
    loop_.erase();
  }

 private:
  [[nodiscard]] Values initial_values() const {
    return {loop_.operands.begin() + 3, loop_.operands.end()};
  }

  /// The first stage's copies of the loop's variables, given a counter and the carried values.
  [[nodiscard]] ValueMap for_first(Value* counter, const Values& carried) const {
    ValueMap copies{{body_.argument(0), counter}};
    for (std::size_t i = 0; i < loop_.results.size(); ++i)
      copies[body_.argument(i + 1)] = carried[i];
    return copies;
  }

  /// What goes round the skewed loop: the old variables, then what crosses between the stages.
  [[nodiscard]] Values to_carry(const ValueMap& first, const Values& with_sums) const {
    Values carried = body_.terminator().operands;
    carried.insert(carried.end(), crossing_.begin(), crossing_.end());
    for (Value*& value : carried) {
      if (const auto copy = first.find(value); copy != first.end()) value = copy->second;
    }
    for (const std::size_t i : skew_.sums) carried[i] = with_sums[i];
    return carried;
  }

  /// Returns `carried` with the new sums.
  Values write_second(Cursor& at, Values carried) const {
    ValueMap copies;
    for (const std::size_t i : skew_.sums) copies[body_.argument(i + 1)] = carried[i];
    for (std::size_t i = 0; i < crossing_.size(); ++i)
      copies[crossing_[i]] = carried[loop_.results.size() + i];
    for (const auto& op : body_.ops) {
      if (skew_.second.contains(op.get())) clone(*op, at, copies);
    }
    for (const std::size_t i : skew_.sums) carried[i] = copies.at(body_.terminator().operands[i]);
    return carried;
  }

  [[nodiscard]] bool is_first(const Op& op) const {
    return !op.has(kTerminator) && !skew_.second.contains(&op);
  }

  /// The start, the stop and the step of all iterations but the first.
  Values later_iterations(Cursor& at) const {
    Value* start = loop_.operands[0];
    Value* stop = loop_.operands[1];
    Value* step = loop_.operands[2];
    Value* second = at.value(OpCode::add, {start, step}, start->type);
    if (step->op->code == OpCode::constant && step->op->attrs.get(Attr::value) == 1)
      return {second, stop, step};
    Value* wraps = is_below(at, second, start);
    return {second, at.value(OpCode::select, {wraps, second, stop}, stop->type), step};
  }

  void write_iterations(Cursor& at) {
    ValueMap first = for_first(loop_.operands[0], initial_values());
    for (const auto& op : body_.ops) {
      if (is_first(*op)) clone(*op, at, first);
    }

    const Values initial = to_carry(first, initial_values());
    Values operands = later_iterations(at);
    operands.insert(operands.end(), initial.begin(), initial.end());
    Op& steady = at.add(OpCode::for_, operands);
    Region& body = steady.add_region();
    Value* counter = body.add_argument(operands[0]->type, body_.argument(0)->name);
    Values carried;
    Values results;
    for (const Value* value : initial) {
      carried.push_back(body.add_argument(value->type, value->name));
      results.push_back(steady.add_result(value->type));
    }
    write_steady_body(Cursor::at_end(body, loop_.location), counter, carried);

    results = write_second(at, results);
    results.resize(loop_.results.size());
    at.add(OpCode::yield, results);
  }

  void write_steady_body(Cursor at, Value* counter, const Values& carried) {
    ValueMap first = for_first(counter, carried);
    Values with_sums;
    for (const auto& op : body_.ops) {
      if (!is_first(*op) || factors_.contains(op.get())) continue;
      if (op.get() == skew_.ping_pong_from) at.add(OpCode::ping_pong_wait);
      clone(*op, at, first);
      if (op.get() != skew_.anchor) continue;
      with_sums = write_second(at, carried);
      if (skew_.ping_pong_from != nullptr) at.add(OpCode::ping_pong_arrive);
    }
    for (const auto& op : body_.ops) {
      if (factors_.contains(op.get())) clone(*op, at, first);
    }
    at.add(OpCode::continue_, to_carry(first, with_sums));
  }

  Op& loop_;
  Region& body_;
  const Skew& skew_;
  Values crossing_;
  /// They give the second stage's register operands. They come last, since the products in flight
  /// read the last iteration's from the same registers.
  std::unordered_set<const Op*> factors_;
};

}  // namespace

Values Skew::crossing() const {
  const Region& body = *anchor->parent;
  const auto is_sum = [&](const Value* value) {
    return std::ranges::any_of(sums, [&](std::size_t i) { return value == body.argument(i + 1); });
  };
  Values values;
  for (const auto& op : body.ops) {
    for (Value* operand : second.contains(op.get()) ? op->operands : Values{}) {
      const bool from_first =
          passes::home_of(operand) == &body && !second.contains(operand->op) && !is_sum(operand);
      if (from_first && std::ranges::count(values, operand) == 0) values.push_back(operand);
    }
  }
  return values;
}

void skew_loop(Op& loop, const Skew& skew) { Skewer(loop, skew).run(); }

}  // namespace tilewire::cuda
