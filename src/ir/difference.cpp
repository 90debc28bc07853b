#include "ir/difference.h"

#include <algorithm>

namespace tilewire::ir {
namespace {

/// An operation, with each operand as the number of its definition.
struct Step {
  const Op* op;
  std::vector<std::size_t> operands;

  bool operator==(const Step& other) const {
    const auto dtype = [](const auto& value) { return value->type.dtype; };
    return op->code == other.op->code && op->attrs == other.op->attrs &&
           operands == other.operands &&
           std::ranges::equal(op->results, other.op->results, {}, dtype, dtype);
  }
};

std::vector<Step> steps_of(const Kernel& kernel) {
  std::unordered_map<const Value*, std::size_t> numbers;
  std::size_t count = 0;
  const auto define = [&](const auto& values) {
    for (const auto& value : values) numbers[value.get()] = count++;
  };
  std::vector<Step> steps;
  define(kernel.body->arguments);
  walk(*kernel.body, [&](const Op& op) {
    // The builder leaves these out where an extent happens to be 1.
    if (op.code == OpCode::broadcast || op.code == OpCode::reshape) {
      numbers[op.result()] = numbers.at(op.operands[0]);
      return;
    }
    Step& step = steps.emplace_back(Step{&op});
    for (const Value* operand : op.operands) step.operands.push_back(numbers.at(operand));
    define(op.results);
    for (const auto& region : op.regions) define(region->arguments);
  });
  return steps;
}

}  // namespace

const Op* first_difference_beyond_shapes(const Kernel& a, const Kernel& b) {
  const std::vector<Step> ours = steps_of(a);
  const std::vector<Step> theirs = steps_of(b);
  if (ours == theirs) return nullptr;
  return std::min(std::ranges::mismatch(ours, theirs).in1, ours.end() - 1)->op;
}

}  // namespace tilewire::ir
