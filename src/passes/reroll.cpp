#include "passes/reroll.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "passes/flow.h"

namespace tilewire::passes {
namespace {

using namespace ir;

constexpr std::size_t kFewestRepetitions = 8;
constexpr std::size_t kMostInRepetition = 8;
/// With 128 to 256 threads, some ten thousand instructions.
constexpr std::int64_t kFewestElements = 1 << 21;

std::vector<Op*> with_nested(Op& op) {
  std::vector<Op*> ops{&op};
  for (const auto& region : op.regions) walk(*region, [&](Op& inner) { ops.push_back(&inner); });
  return ops;
}

/// What an operation is, but for the values that it reads from outside itself.
struct Form {
  explicit Form(Op& op) {
    std::unordered_map<const Value*, std::size_t> numbers;
    for (Op* each : with_nested(op)) {
      Step& step = steps.emplace_back(Step{each->code, each->attrs});
      if (each->location) step.place = {each->location->file, each->location->line};
      for (Value*& operand : each->operands) {
        const auto own = numbers.find(operand);
        step.operands.push_back(own != numbers.end() ? std::optional(own->second) : std::nullopt);
        if (own == numbers.end()) inputs.push_back(&operand);
      }
      const auto define = [&](const auto& value) {
        numbers.emplace(value.get(), numbers.size());
        step.types.push_back(value->type);
      };
      std::ranges::for_each(each->results, define);
      for (const auto& region : each->regions) std::ranges::for_each(region->arguments, define);
    }
  }

  struct Step {
    OpCode code;
    Attributes attrs;
    std::pair<std::string, int> place;
    std::vector<std::optional<std::size_t>> operands;
    std::vector<Type> types;

    bool operator==(const Step&) const = default;
  };

  std::vector<Step> steps;
  std::vector<Value**> inputs;
};

/// A region's operations but for its constants, which repetitions share at random.
struct Sequence {
  explicit Sequence(const Region& region) {
    for (const auto& op : region.ops) {
      if (op->code == OpCode::constant || op->has(kTerminator)) continue;
      places[op.get()] = ops.size();
      ops.push_back(op.get());
      forms.emplace_back(*op);
    }
  }

  std::vector<Op*> ops;
  std::vector<Form> forms;
  std::unordered_map<const Op*, std::size_t> places;
};

/// `count` repetitions of `period` operations, from `first` on.
class Run {
 public:
  Run(Sequence& sequence, std::size_t first, std::size_t period)
      : sequence_(sequence), first_(first), period_(period) {
    std::size_t end = first + period;
    while (end < sequence.ops.size() && !leaves_early(*sequence.ops[end]) &&
           sequence.forms[end].steps == sequence.forms[end - period].steps) {
      ++end;
    }
    count_ = (end - first) / period;
  }

  [[nodiscard]] bool is_long() const {
    std::int64_t elements = 0;
    for (std::size_t i = first_; i < first_ + period_; ++i) {
      for (const Op* op : with_nested(*sequence_.ops[i])) {
        // A loop over PEs is unrolled so that their latencies overlap.
        if (op->has(kNeedsWorld)) return false;
        // These take several instructions for each element.
        const bool is_heavy =
            op->code == OpCode::reduce || op->code == OpCode::scan || op->code == OpCode::mma;
        const int weight = is_heavy ? 6 : 1;
        for (const Value* operand : op->operands) elements += weight * operand->type.size();
      }
    }
    return count_ >= kFewestRepetitions &&
           elements * static_cast<std::int64_t>(count_) >= kFewestElements;
  }

  /// Whether all repetitions hand on their values alike.
  bool is_regular(Uses& uses) {
    for (std::size_t i = first_; i < first_ + period_; ++i) {
      for (std::size_t slot = 0; slot < sequence_.forms[i].inputs.size(); ++slot) {
        if (!classify(i, slot)) return false;
      }
    }
    return find_results(uses);
  }

  [[nodiscard]] std::int64_t carried_elements() const {
    std::int64_t elements = 0;
    for (const auto& [operand, later] : carried_) elements += later->type.size();
    return elements;
  }

  void rewrite() {
    const Type index = Type::scalar(DType::int32);
    Cursor before = Cursor::after(*sequence_.ops[end() - 1]);
    Op& loop = before.add(OpCode::for_, {before.constant(index, 0),
                                         before.constant(index, static_cast<std::int64_t>(count_)),
                                         before.constant(index, 1)});
    Region& body = loop.add_region();
    Value* counter = body.add_argument(index);
    Values next;
    const auto add_variable = [&](Value* first, Value* later) {
      loop.operands.push_back(first);
      loop.add_result(first->type);
      next.push_back(later);
      return body.add_argument(first->type, later->name);
    };
    std::map<std::pair<Value*, Value*>, Value*> variables;
    for (const auto& [operand, later] : carried_) {
      Value*& variable = variables[{*operand, later}];
      if (variable == nullptr) variable = add_variable(*operand, later);
      *operand = variable;
    }
    ValueMap results;
    for (const Value* result : results_) {
      const std::size_t i = std::ranges::find(next, in_first(result)) - next.begin();
      if (i == next.size())
        add_variable(Cursor::before(loop).value(OpCode::undefined, {}, result->type),
                     in_first(result));
      results[result] = loop.result(i);
    }
    Cursor at = Cursor::at_end(body, loop.location);
    for (const auto& [operand, start, step] : counted_) {
      const Type type = (*operand)->type;
      Value* offset = at.value(OpCode::mul, {counter, at.constant(index, step)}, index);
      Value* number = at.value(OpCode::add, {at.constant(index, start), offset}, index);
      number =
          at.value(OpCode::reshape, {number}, Type::tile(type.dtype, Shape(type.shape.size(), 1)));
      *operand = at.value(OpCode::broadcast, {number}, type);
    }
    for (std::size_t i = first_; i < first_ + period_; ++i) at.take(*sequence_.ops[i]);
    at.add(OpCode::continue_, next);
    replace_uses(*loop.parent, results);
    for (std::size_t i = end(); i-- > first_ + period_;) sequence_.ops[i]->erase();
  }

 private:
  [[nodiscard]] std::size_t end() const { return first_ + count_ * period_; }

  /// None for an operation that is not in the run.
  [[nodiscard]] std::optional<std::size_t> repetition_of(const Op* op) const {
    const auto place = sequence_.places.find(op);
    if (place == sequence_.places.end() || place->second < first_ || place->second >= end())
      return std::nullopt;
    return (place->second - first_) / period_;
  }

  /// The first repetition's value that stands where `value` does in its own.
  [[nodiscard]] Value* in_first(const Value* value) const {
    const auto result = std::ranges::find(value->op->results, value, &std::unique_ptr<Value>::get);
    return sequence_.ops[first_ + (sequence_.places.at(value->op) - first_) % period_]->result(
        result - value->op->results.begin());
  }

  bool classify(std::size_t i, std::size_t slot) {
    const auto input = [&](std::size_t n) {
      return *sequence_.forms[i + n * period_].inputs[slot];
    };
    const auto in_all_later = [&](const auto& test) {
      for (std::size_t n = 1; n < count_; ++n) {
        if (!test(input(n), n)) return false;
      }
      return true;
    };
    Value** operand = sequence_.forms[i].inputs[slot];
    const auto comes_from = [&](std::size_t back) {
      return in_all_later([&](const Value* value, std::size_t n) {
        return repetition_of(value->op) == n - back && in_first(value) == in_first(input(1));
      });
    };
    if (repetition_of(input(0)->op)) return comes_from(0) && in_first(input(1)) == input(0);
    if (in_all_later([&](const Value* value, std::size_t) { return value == input(0); }))
      return true;
    if (comes_from(1) && input(0)->type == input(1)->type) {
      carried_.push_back({operand, input(1)});
      return true;
    }
    const auto number = [&](const Value* value) -> std::optional<std::int64_t> {
      const bool is_number = value->op != nullptr && value->op->code == OpCode::constant &&
                             value->type == input(0)->type && value->type.dtype == DType::int32;
      return is_number ? std::optional(value->op->attrs.get(Attr::value)) : std::nullopt;
    };
    // With constant indices, these only rename registers.
    const OpCode code = sequence_.ops[i]->code;
    const auto start = number(input(0));
    if (!start || code == OpCode::extract || code == OpCode::insert) return false;
    const std::int64_t step = number(input(1)).value_or(0) - *start;
    counted_.push_back({operand, *start, step});
    return std::in_range<std::int32_t>(step) &&
           in_all_later([&](const Value* value, std::size_t n) {
             return number(value) == *start + step * static_cast<std::int64_t>(n);
           });
  }

  bool find_results(Uses& uses) {
    const Region& region = *sequence_.ops[first_]->parent;
    for (std::size_t i = first_; i < end(); ++i) {
      for (const auto& result : sequence_.ops[i]->results) {
        const auto is_in_run = [&](Op* user) {
          return repetition_of(ancestor_in(region, *user)).has_value();
        };
        if (std::ranges::all_of(uses[result.get()], is_in_run)) continue;
        if (i + period_ < end()) return false;
        results_.push_back(result.get());
      }
    }
    return true;
  }

  struct Counted {
    Value** operand;
    std::int64_t start;
    std::int64_t step;
  };

  Sequence& sequence_;
  std::size_t first_;
  std::size_t period_;
  std::size_t count_;
  std::vector<std::pair<Value**, Value*>> carried_;  // an operand, and its value the second time
  std::vector<Counted> counted_;
  Values results_;  // of the last repetition, which later operations read
};

bool reroll_one(Region& region) {
  if (region.ops.size() < kFewestRepetitions) return false;
  Sequence sequence(region);
  Uses uses = find_uses(region);
  // The first repetition may differ from the rest, as it holds what they all share.
  std::map<std::pair<std::pair<std::string, int>, OpCode>, std::vector<std::size_t>> places;
  for (std::size_t i = 0; i < sequence.ops.size(); ++i) {
    const Form::Step& step = sequence.forms[i].steps[0];
    places[{step.place, step.code}].push_back(i);
  }
  // A run can start anywhere in a repetition. It is cut where the fewest elements cross.
  std::optional<Run> best;
  const auto consider = [&](std::size_t first, std::size_t period) {
    Run run(sequence, first, period);
    if (!run.is_long() || !run.is_regular(uses)) return false;
    if (!best || run.carried_elements() < best->carried_elements()) best.emplace(std::move(run));
    return true;
  };
  for (const auto& [key, at] : places) {
    // One line may come several times in a repetition, from an inner loop or a function.
    for (std::size_t times = 1;
         times <= kMostInRepetition && at.size() >= kFewestRepetitions * times; ++times) {
      if (consider(at[0], at[times] - at[0]) || consider(at[times], at[2 * times] - at[times]))
        break;
    }
  }
  if (best) best->rewrite();
  return best.has_value();
}

}  // namespace

void reroll_loops(Region& region) {
  while (reroll_one(region)) continue;
  for (const auto& op : region.ops) {
    for (const auto& inner : op->regions) reroll_loops(*inner);
  }
}

}  // namespace tilewire::passes
