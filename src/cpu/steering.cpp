#include "cpu/steering.h"

#include <algorithm>

namespace tilewire::cpu {
namespace {

using ir::Op;
using ir::OpCode;
using ir::Value;

bool is_plain(const Op& op) { return op.attrs.get<ir::Order>(ir::Attr::order) == ir::Order::weak; }

bool is_plain_write(const Op& op) {
  return (op.code == OpCode::store || op.code == OpCode::scatter) && is_plain(op);
}

bool is_reader(const Op& op) {
  return op.code == OpCode::wait || op.code == OpCode::atomic || op.code == OpCode::atomic_cas ||
         (op.code == OpCode::load && !is_plain(op));
}

bool is_one_integer(const ir::Type& type) {
  return type.is_tile() && type.size() == 1 && is_integer(type.dtype);
}

bool keeps_value(const Op& op) {
  if (op.code == OpCode::convert) {
    const ir::Type& from = op.operands[0]->type;
    const ir::Type& to = op.result()->type;
    return is_one_integer(to) && byte_width(to.dtype) >= byte_width(from.dtype);
  }
  const bool reshapes = op.code == OpCode::reshape || op.code == OpCode::broadcast;
  return op.code == OpCode::assume || (reshapes && op.result()->type.size() == 1);
}

}  // namespace

Steering::Steering(const ir::Kernel& kernel, const passes::Origins& origins) {
  const std::vector<Op*> ops = ir::all_ops(*kernel.body);
  if (std::ranges::none_of(ops, [](const Op* op) { return is_reader(*op); })) return;
  for (const Op* op : ops) link(*op);
  link_through_memory(ops, origins);
  spread_steering();
  Values all_copies;
  for (const Op* op : ops) {
    if (is_reader(*op)) all_copies.merge(copies_of(op->result()));
  }
  for (const Op* op : ops) {
    if (is_reader(*op)) classify(*op, all_copies);
  }
}

Steering::Reader Steering::reader(const Op& access) const {
  const auto found = readers_.find(&access);
  return found != readers_.end() ? found->second : Reader{};
}

const Steering::Judgement* Steering::judgement(const Op& op) const {
  const auto found = judgements_.find(&op);
  return found != judgements_.end() ? &found->second : nullptr;
}

void Steering::add_edge(const Value* from, const Value* to, bool copies) {
  edges_[from].push_back({to, copies});
  sources_[to].push_back(from);
}

void Steering::link(const Op& op) {
  const bool is_loop = op.code == OpCode::for_ || op.code == OpCode::loop;
  if (is_loop || op.has(ir::kTerminator)) return link_control(op);
  if (op.code == OpCode::print) return;
  if (op.has(ir::kPure)) {
    for (const Value* operand : op.operands) {
      for (const auto& result : op.results) add_edge(operand, result.get(), keeps_value(op));
    }
    return;
  }
  steer_directly_.insert(op.operands.begin(), op.operands.end() - (is_plain_write(op) ? 1 : 0));
}

void Steering::link_control(const Op& op) {
  const Op* target = op.has(ir::kTerminator) ? ir::target_of(op) : &op;
  if (target == nullptr) return;
  const bool is_counted = target->code == OpCode::for_;
  const bool repeats = target == &op || op.code == OpCode::continue_;
  const std::size_t bounds = op.code == OpCode::for_ ? 3 : 0;
  steer_directly_.insert(op.operands.begin(), op.operands.begin() + bounds);
  // A reduction's region yields parts of its results, and not the results.
  const bool copies = !target->has(ir::kPure);
  for (std::size_t i = 0; bounds + i < op.operands.size(); ++i) {
    const Value* operand = op.operands[bounds + i];
    if (repeats) add_edge(operand, target->region().argument(i + (is_counted ? 1 : 0)), true);
    if (!repeats || is_counted) add_edge(operand, target->result(i), copies);
  }
}

void Steering::link_through_memory(const std::vector<Op*>& ops, const passes::Origins& origins) {
  std::vector<const Op*> reads;
  for (const Op* op : ops) {
    if (op->has(ir::kReads) && !op->results.empty() && !op->operands.empty() &&
        op->operands[0]->type.is_array()) {
      reads.push_back(op);
    }
  }
  for (const Op* write : ops) {
    if (!is_plain_write(*write)) continue;
    for (const Op* read : reads) {
      if (origins.may_overlap(write->operands[0], read->operands[0])) {
        add_edge(write->operands.back(), read->result(), false);
      }
    }
  }
}

void Steering::spread_steering() {
  steer_ = steer_directly_;
  for (std::vector<const Value*> open(steer_.begin(), steer_.end()); !open.empty();) {
    const Value* value = open.back();
    open.pop_back();
    for (const Value* source : sources_[value]) {
      if (steer_.insert(source).second) open.push_back(source);
    }
  }
}

Steering::Values Steering::copies_of(const Value* value) const {
  Values copies{value};
  for (std::vector<const Value*> open{value}; !open.empty();) {
    const auto found = edges_.find(open.back());
    open.pop_back();
    if (found == edges_.end()) continue;
    for (const Edge& edge : found->second) {
      if (edge.copies && copies.insert(edge.to).second) open.push_back(edge.to);
    }
  }
  return copies;
}

void Steering::classify(const Op& access, const Values& all_copies) {
  Reader& reader = readers_[&access];
  reader.number = static_cast<int>(readers_.size());
  if (!steer_.contains(access.result())) return;
  reader.steers = Steers::freely;
  if (!is_one_integer(access.result()->type)) return;

  std::vector<std::pair<const Op*, std::size_t>> comparisons;
  for (const Value* copy : copies_of(access.result())) {
    if (steer_directly_.contains(copy)) return;
    for (const Edge& edge : edges_[copy]) {
      if (edge.copies || !steer_.contains(edge.to)) continue;
      const Op* user = edge.to->op;
      if (user == nullptr || user->code != OpCode::compare) return;
      // The operations of a reduction's region run on many lanes at once.
      const Op* owner = user->parent->parent;
      if (owner != nullptr && (owner->code == OpCode::reduce || owner->code == OpCode::scan))
        return;
      // Of two values that were both read, one is taken as a bound on the other.
      const std::size_t side = all_copies.contains(user->operands[0]) ? 0 : 1;
      if (user->operands[1 - side] == copy) return;
      comparisons.emplace_back(user, side);
    }
  }
  reader.steers = Steers::by_comparisons;
  for (const auto& [comparison, side] : comparisons) {
    judgements_.try_emplace(comparison, Judgement{side, {}})
        .first->second.readers.push_back(reader.number);
  }
}

}  // namespace tilewire::cpu
