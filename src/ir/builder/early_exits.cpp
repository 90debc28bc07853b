#include "ir/builder/early_exits.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace tilewire::ir::build {
namespace {

/// Each early exit nests what follows it one level deeper.
constexpr int kMaxExitsInARow = 32;

bool ends_in(const Region& region, OpCode code) {
  return !region.ops.empty() && region.terminator().code == code;
}

/// Whether `op` is, or holds in its branches, a `jump` of the loop around it.
bool holds(const Op& op, OpCode jump) {
  if (op.code != OpCode::if_) return op.code == jump;
  return std::ranges::any_of(op.regions, [&](const auto& region) {
    return std::ranges::any_of(region->ops, [&](const auto& inner) { return holds(*inner, jump); });
  });
}

class Flattener {
 public:
  void run(Region& body) {
    std::vector<Op*> ops = all_ops(body);
    std::erase_if(ops, [](const Op* op) { return op->code != OpCode::loop; });
    for (auto loop = ops.rbegin(); loop != ops.rend(); ++loop) flatten(**loop);
    replace_uses(body, replacements_);
  }

 private:
  void flatten(Op& loop) {
    Region& body = loop.region();
    const auto repeats = [](const auto& op) { return holds(*op, OpCode::continue_); };
    if (std::ranges::any_of(body.ops, repeats) || !sink_into_branches(body, 0)) return;
    yield_at_exits(body, loop);
    retire(body.arguments, loop.operands);
    retire(loop.results, body.terminator().operands);
    body.terminator().erase();
    Cursor cursor = Cursor::before(loop);
    while (!body.ops.empty()) cursor.take(*body.ops.front());
    loop.erase();
  }

  /// Moves what follows a branch with an exit into its other side. Returns whether every exit is
  /// now the last thing that the loop does.
  bool sink_into_branches(Region& region, int depth) {
    const auto found = std::ranges::find_if(region.ops, [](const auto& op) {
      return op->code == OpCode::if_ && holds(*op, OpCode::break_);
    });
    if (found == region.ops.end()) return true;
    if (depth == kMaxExitsInARow) return false;
    Op& branch = **found;
    const bool first_goes_on = ends_in(branch.region(0), OpCode::yield);
    const bool second_goes_on = ends_in(branch.region(1), OpCode::yield);
    if (first_goes_on && second_goes_on) {
      if ((*std::next(found))->code != OpCode::break_) return false;
      copy_exit_into_both_sides(branch);
    } else if (first_goes_on || second_goes_on) {
      Region& side = branch.region(first_goes_on ? 0 : 1);
      retire(branch.results, side.terminator().operands);
      side.terminator().erase();
      Cursor cursor = Cursor::at_end(side);
      while (std::next(found) != region.ops.end()) cursor.take(**std::next(found));
    }
    return sink_into_branches(branch.region(0), depth + 1) &&
           sink_into_branches(branch.region(1), depth + 1);
  }

  void copy_exit_into_both_sides(Op& branch) {
    Op& exit = branch.parent->terminator();
    for (const auto& side : branch.regions) {
      Op& yield = side->terminator();
      Values operands;
      for (Value* operand : exit.operands) {
        while (replacements_.contains(operand)) operand = replacements_.at(operand);
        const auto result = std::ranges::find_if(
            branch.results, [&](const auto& candidate) { return candidate.get() == operand; });
        operands.push_back(result == branch.results.end()
                               ? operand
                               : yield.operands.at(result - branch.results.begin()));
      }
      yield.code = OpCode::break_;
      yield.operands = std::move(operands);
    }
    exit.erase();
    retire(branch.results, {});
  }

  /// Makes `region` yield what it would have handed to `break`.
  static void yield_at_exits(Region& region, const Op& loop) {
    if (ends_in(region, OpCode::break_)) {
      region.terminator().code = OpCode::yield;
      return;
    }
    Op* branch = ends_in(region, OpCode::if_) ? &region.terminator() : nullptr;
    if (branch != nullptr) {
      for (const auto& side : branch->regions) yield_at_exits(*side, loop);
    }
    Cursor cursor = Cursor::at_end(region, loop.location);
    Values results;
    for (const auto& result : loop.results) {
      results.push_back(branch != nullptr ? branch->add_result(result->type)
                                          : cursor.value(OpCode::undefined, {}, result->type));
      results.back()->name = result->name;
    }
    cursor.add(OpCode::yield, results);
  }

  /// Removes `values`. Their uses are rewritten once, at the end, so they must live until then.
  void retire(std::vector<std::unique_ptr<Value>>& values, const Values& successors) {
    for (std::size_t i = 0; i < successors.size(); ++i) {
      replacements_[values.at(i).get()] = successors[i];
    }
    std::ranges::move(values, std::back_inserter(retired_));
    values.clear();
  }

  ValueMap replacements_;
  std::vector<std::unique_ptr<Value>> retired_;
};

}  // namespace

void turn_early_exits_into_branches(Region& body) { Flattener().run(body); }

}  // namespace tilewire::ir::build
