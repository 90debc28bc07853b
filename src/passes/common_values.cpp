#include "passes/common_values.h"

#include <algorithm>

namespace tilewire::passes {
namespace {

using namespace ir;

std::size_t hash_of(const Op& op) {
  auto hash = static_cast<std::size_t>(op.code);
  for (const Value* operand : op.operands) hash = hash * 31 + std::hash<const Value*>()(operand);
  for (const auto& entry : op.attrs.entries()) {
    if (const auto* integer = std::get_if<std::int64_t>(&entry.value)) hash = hash * 31 + *integer;
    if (const auto* real = std::get_if<double>(&entry.value)) hash ^= std::hash<double>()(*real);
  }
  return hash;
}

bool is_identity(const Op& op) {
  const bool relabels =
      op.code == OpCode::reshape || op.code == OpCode::broadcast || op.code == OpCode::convert ||
      op.code == OpCode::bitcast || op.code == OpCode::convert_layout ||
      (op.code == OpCode::permute && std::ranges::is_sorted(op.attrs.integers(Attr::axes)));
  return relabels && op.operands[0]->type == op.result()->type;
}

class Merger {
 public:
  void run(Region& region) {
    std::vector<std::size_t> added;
    for (const auto& op : region.ops) {
      for (Value*& operand : op->operands) {
        if (const auto found = merged_.find(operand); found != merged_.end())
          operand = found->second;
      }
      for (const auto& inner : op->regions) run(*inner);
      if (!op->has(kPure) || !op->regions.empty() || op->results.size() != 1) continue;
      const std::size_t hash = hash_of(*op);
      if (Value* twin = is_identity(*op) ? op->operands[0] : find(*op, hash)) {
        merged_[op->result()] = twin;
      } else {
        visible_[hash].push_back(op.get());
        added.push_back(hash);
      }
    }
    for (const std::size_t hash : added) visible_[hash].pop_back();
  }

 private:
  Value* find(const Op& op, std::size_t hash) {
    for (const Op* other : visible_[hash]) {
      if (other->code == op.code && other->operands == op.operands && other->attrs == op.attrs &&
          other->result()->type == op.result()->type) {
        return other->result();
      }
    }
    return nullptr;
  }

  std::unordered_map<std::size_t, std::vector<const Op*>> visible_;
  ValueMap merged_;
};

}  // namespace

void merge_common_values(Region& body) { Merger().run(body); }

}  // namespace tilewire::passes
