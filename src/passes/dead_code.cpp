#include "passes/dead_code.h"

#include <unordered_set>

#include "passes/flow.h"

namespace tilewire::passes {
namespace {

using namespace ir;

class Liveness {
 public:
  explicit Liveness(Region& body) {
    for (const Flow& flow : all_flows(body)) sources_[flow.to].push_back(flow.from());
    walk(body, [&](Op& op) {
      if (op.has(kTerminator)) terminators_[target_of(op)].push_back(&op);
    });
    walk(body, [&](Op& op) {
      if (has_side_effect(op)) keep(&op);
    });
    while (!pending_.empty()) {
      const Value* value = pending_.back();
      pending_.pop_back();
      follow(value);
    }
  }

  [[nodiscard]] bool live(const Op& op) const { return ops_.contains(&op); }
  [[nodiscard]] bool live(const Value* value) const { return values_.contains(value); }

 private:
  void keep(const Value* value) {
    if (values_.insert(value).second) pending_.push_back(value);
  }

  void keep(Op* op) {
    if (op == nullptr || !ops_.insert(op).second) return;
    keep(op->parent->parent);
    const std::vector<Flow> flows = flows_from(*op);
    const std::size_t needed = flows.empty() ? op->operands.size() : flows.front().operand;
    for (std::size_t i = 0; i < needed; ++i) keep(op->operands[i]);
    for (Op* terminator : terminators_[op]) keep(terminator);
  }

  void follow(const Value* value) {
    Op* owner = value->op != nullptr ? value->op : value->region->parent;
    keep(owner);
    for (const Value* source : sources_[value]) keep(source);
    if (owner == nullptr || owner->code != OpCode::for_) return;
    // A counted loop has one list for what it carries and what it gives.
    for (std::size_t i = 0; i < owner->results.size(); ++i) {
      const Value* argument = owner->region().argument(i + 1);
      if (value != argument && value != owner->result(i)) continue;
      keep(argument);
      keep(owner->result(i));
    }
  }

  std::unordered_map<const Value*, std::vector<const Value*>> sources_;
  std::unordered_map<const Op*, std::vector<Op*>> terminators_;
  std::unordered_set<const Op*> ops_;
  std::unordered_set<const Value*> values_;
  std::vector<const Value*> pending_;
};

void sweep(Region& region, const Liveness& liveness) {
  std::erase_if(region.ops,
                [&](const auto& op) { return !op->has(kTerminator) && !liveness.live(*op); });
  for (const auto& op : region.ops) {
    for (const Flow& flow : flows_from(*op)) {
      if (!liveness.live(flow.to)) flow.from() = nullptr;
    }
    std::erase(op->operands, nullptr);
    for (const auto& inner : op->regions) sweep(*inner, liveness);
    if (!op->has(kControl)) continue;
    const auto dead = [&](const auto& value) { return !liveness.live(value.get()); };
    std::erase_if(op->results, dead);
    if (!is_loop(*op)) continue;
    auto& arguments = op->region().arguments;
    const auto first = arguments.begin() + (op->code == OpCode::for_ ? 1 : 0);
    arguments.erase(std::remove_if(first, arguments.end(), dead), arguments.end());
  }
}

}  // namespace

bool has_side_effect(const Op& op) {
  return op.has(kWrites) || op.has(kOrdered) || op.has(kWaits) ||
         (op.has(kReads) && op.attrs.get<Order>(Attr::order) != Order::weak);
}

void remove_dead_code(Region& body) { sweep(body, Liveness(body)); }

}  // namespace tilewire::passes
