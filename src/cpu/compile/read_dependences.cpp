#include "cpu/compile/read_dependences.h"

#include <algorithm>
#include <optional>
#include <span>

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

/// Unlike a reader's, the result of a `test` or a `wait_any` is not the flag's value.
bool is_look(const Op& op) {
  return is_reader(op) || op.code == OpCode::test || op.code == OpCode::wait_any;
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

/// Whether `value` is one of those that were `read`, or a right shift of one.
bool may_be_tested(const Value* value, const std::unordered_set<const Value*>& read) {
  const Op* op = value->op;
  return read.contains(op != nullptr && op->code == OpCode::shr ? op->operands[0] : value);
}

/// The last operand of `op`, if it is a constant.
std::optional<std::int64_t> constant_operand(const Op& op) {
  const Op* source = op.operands.back()->op;
  if (source == nullptr || source->code != OpCode::constant) return std::nullopt;
  if (!is_integer(source->result()->type.dtype)) return std::nullopt;
  return source->attrs.get(ir::Attr::value);
}

/// Whether it changes memory, unlike `atomic_add(flag, 0)`.
bool changes_memory(const Op& op) {
  if (op.code == OpCode::atomic_cas) return op.operands.back() != op.operands.end()[-2];
  if (op.code != OpCode::atomic) return op.has(ir::kWrites);
  switch (op.attrs.get<ir::Combine>(ir::Attr::combine)) {
    case ir::Combine::set:
    case ir::Combine::min: return true;
    case ir::Combine::bit_and: return constant_operand(op) != -1;
    default: return constant_operand(op) != 0;
  }
}

bool counts_up(const Op& op) {
  return (op.code == OpCode::atomic || op.code == OpCode::signal) &&
         op.attrs.get<ir::Combine>(ir::Attr::combine) == ir::Combine::add &&
         constant_operand(op) > 0;
}

/// Whether `loop` does nothing but poll, and hands on nothing but the values that it `read`.
bool only_polls(const Op& loop, const std::unordered_set<const Value*>& read) {
  const auto is_read = [&](const auto& value) { return read.contains(value.get()); };
  const auto is_idle = [](const Op* op) {
    return op->has(ir::kPure) || op->has(ir::kTerminator) || op->code == OpCode::if_ ||
           (is_look(*op) && !changes_memory(*op));
  };
  return loop.code == OpCode::loop && std::ranges::all_of(loop.region().arguments, is_read) &&
         std::ranges::all_of(loop.results, is_read) &&
         std::ranges::all_of(ir::all_ops(loop.region()), is_idle);
}

/// Common values are merged only where one is in scope of the other.
bool are_equal(const Value* a, const Value* b) {
  if (a == b) return true;
  return a->op != nullptr && b->op != nullptr && a->op->has(ir::kPure) && a->op->regions.empty() &&
         a->op->code == b->op->code && a->op->attrs == b->op->attrs &&
         std::ranges::equal(a->op->operands, b->op->operands, are_equal);
}

bool may_meet(const Op& a, const Op& b, const passes::Origins& origins) {
  const auto indices = [](const Op& op) {
    return std::span(op.operands).subspan(1, op.operands[0]->type.rank);
  };
  return origins.may_overlap(a.operands[0], b.operands[0]) &&
         std::ranges::equal(indices(a), indices(b), are_equal);
}

}  // namespace

ReadDependences::ReadDependences(const ir::Kernel& kernel, const passes::Origins& origins) {
  const std::vector<Op*> ops = ir::all_ops(*kernel.body);
  if (std::ranges::none_of(ops, [](const Op* op) { return is_look(*op); })) return;
  for (const Op* op : ops) link(*op);
  link_through_memory(ops, origins);
  Values direct;
  for (const auto& [value, user] : steer_directly_) direct.insert(value);
  steer_ = with_sources(std::move(direct));
  Values all_copies;
  for (const Op* op : ops) {
    if (is_reader(*op)) all_copies.merge(copies_of(op->result()));
  }
  for (const Op* op : ops) {
    if (is_reader(*op)) classify(*op, all_copies);
  }
  find_contenders(ops, all_copies, origins);
}

ReadDependences::Reader ReadDependences::reader(const Op& access) const {
  const auto found = readers_.find(&access);
  return found != readers_.end() ? found->second : Reader{};
}

const ReadDependences::Predicate* ReadDependences::predicate(const Op& op) const {
  const auto found = predicates_.find(&op);
  return found != predicates_.end() ? &found->second : nullptr;
}

void ReadDependences::add_edge(const Value* from, const Value* to, bool copies) {
  edges_[from].push_back({to, copies});
  sources_[to].push_back(from);
}

void ReadDependences::link(const Op& op) {
  const bool is_loop = op.code == OpCode::for_ || op.code == OpCode::loop;
  if (is_loop || op.has(ir::kTerminator)) return link_control(op);
  if (op.code == OpCode::print || op.code == OpCode::assert_) return;
  if (op.has(ir::kPure)) {
    for (const Value* operand : op.operands) {
      for (const auto& result : op.results) add_edge(operand, result.get(), keeps_value(op));
    }
    return;
  }
  const std::size_t steering_operands = op.operands.size() - (is_plain_write(op) ? 1 : 0);
  for (std::size_t i = 0; i < steering_operands; ++i) steer_directly_.emplace(op.operands[i], &op);
}

void ReadDependences::link_control(const Op& op) {
  const Op* target = op.has(ir::kTerminator) ? ir::target_of(op) : &op;
  if (target == nullptr) return;
  const bool is_counted = target->code == OpCode::for_;
  const bool repeats = target == &op || op.code == OpCode::continue_;
  const std::size_t bounds = op.code == OpCode::for_ ? 3 : 0;
  for (std::size_t i = 0; i < bounds; ++i) steer_directly_.emplace(op.operands[i], &op);
  // A reduction's region yields parts of its results, and not the results.
  const bool copies = !target->has(ir::kPure);
  for (std::size_t i = 0; bounds + i < op.operands.size(); ++i) {
    const Value* operand = op.operands[bounds + i];
    if (repeats) add_edge(operand, target->region().argument(i + (is_counted ? 1 : 0)), true);
    if (!repeats || is_counted) add_edge(operand, target->result(i), copies);
  }
}

void ReadDependences::link_through_memory(const std::vector<Op*>& ops,
                                          const passes::Origins& origins) {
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

ReadDependences::Values ReadDependences::with_sources(Values values) const {
  for (std::vector<const Value*> open(values.begin(), values.end()); !open.empty();) {
    const auto found = sources_.find(open.back());
    open.pop_back();
    if (found == sources_.end()) continue;
    for (const Value* source : found->second) {
      if (values.insert(source).second) open.push_back(source);
    }
  }
  return values;
}

ReadDependences::Values ReadDependences::copies_of(const Value* value) const {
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

void ReadDependences::classify(const Op& access, const Values& all_copies) {
  Reader& reader = readers_[&access];
  reader.number = static_cast<int>(readers_.size());
  if (!steer_.contains(access.result())) return;
  reader.steers = Steers::freely;
  if (!is_one_integer(access.result()->type)) return;

  Tests tests;
  for (const Value* copy : copies_of(access.result())) {
    if (!find_tests(copy, all_copies, tests)) return;
  }
  reader.steers = Steers::by_comparisons;
  for (const auto& [test, side] : tests) {
    predicates_.try_emplace(test, Predicate{side, {}})
        .first->second.readers.push_back(reader.number);
  }
}

bool ReadDependences::find_tests(const Value* value, const Values& all_copies, Tests& tests) const {
  if (steer_directly_.contains(value)) return false;
  const bool is_shifted = !all_copies.contains(value);
  const auto edges = edges_.find(value);
  if (edges == edges_.end()) return true;
  for (const Edge& edge : edges->second) {
    if ((edge.copies && !is_shifted) || !steer_.contains(edge.to)) continue;
    const Op* user = edge.to->op;
    if (user == nullptr) return false;
    const bool shifts = user->code == OpCode::shr && user->operands[0] == value;
    const bool takes_whole = user->code == OpCode::compare || shifts;
    if (user->code != OpCode::bit_and && (is_shifted || !takes_whole)) return false;
    // The operations of a reduction's region run on many lanes at once.
    const Op* owner = user->parent->parent;
    if (owner != nullptr && (owner->code == OpCode::reduce || owner->code == OpCode::scan)) {
      return false;
    }
    // Of two values that were both read, one is taken as a bound on the other.
    const std::size_t side = user->operands[0] == value ? 0 : 1;
    const Value* other = user->operands[1 - side];
    if (other == value || (side == 1 && may_be_tested(other, all_copies))) return false;
    if (shifts && !find_tests(edge.to, all_copies, tests)) return false;
    tests.emplace_back(user, side);
  }
  return true;
}

void ReadDependences::find_contenders(const std::vector<Op*>& ops, const Values& all_copies,
                                      const passes::Origins& origins) {
  std::unordered_set<const Op*> polling;  // the polls, and the branches that end their loops
  for (const Op* loop : ops) {
    if (!only_polls(*loop, all_copies)) continue;
    for (const Op* op : ir::all_ops(loop->region())) polling.insert(op);
    for (const Value* first : loop->operands) {
      if (first->op != nullptr && !changes_memory(*first->op)) polling.insert(first->op);
    }
  }
  Values direct;
  for (const auto& [value, user] : steer_directly_) {
    if (user->code != OpCode::if_ || !polling.contains(user)) direct.insert(value);
  }
  const Values steer_more_than_polls = with_sources(std::move(direct));

  std::vector<const Op*> waits;
  for (const Op* op : ops) {
    if (op->operands.empty() || !op->operands[0]->type.is_array()) continue;
    const bool polls = polling.contains(op);
    const bool is_steered =
        is_look(*op) && (polls ? steer_more_than_polls : steer_).contains(op->result());
    // To change the flag that one has waited for is to take a lock, unless that only counts on.
    const auto meets = [&](const Op* wait) { return may_meet(*wait, *op, origins); };
    const bool takes = changes_memory(*op) && !counts_up(*op) && std::ranges::any_of(waits, meets);
    if (is_steered || takes) contenders_.insert(op);
    if (op->code == OpCode::wait || (polls && is_reader(*op))) waits.push_back(op);
  }
}

}  // namespace tilewire::cpu
