#include <algorithm>
#include <map>
#include <unordered_set>

#include "cuda/analysis/effects.h"
#include "cuda/lower/passes.h"
#include "cuda/lower/pipeline/channels.h"
#include "passes/dead_code.h"
#include "passes/flow.h"
#include "passes/origins.h"

// Warp specialisation. Every role runs the block's control flow, and they meet at channels in the
// same order. Since the program before the split is one valid interleaving of them all, no number
// of stages can deadlock them.
namespace tilewire::cuda {
namespace {

using namespace ir;

/// Says which role runs each operation.
class Owners {
 public:
  Owners(const Kernel& kernel, const Region& program)
      : origins_(kernel), order_(program), has_producer_(contains_if(program, fills_channel)) {
    walk(*kernel.body, [&](const Op& op) {
      if (op.has(kWrites)) writes_.push_back(op.operands[0]);
    });
    const std::vector<Op*> ops = all_ops(program);
    for (auto at = ops.rbegin(); at != ops.rend(); ++at) {
      Op& op = **at;
      if (acquires(op) && !op.attrs.flag(Attr::role) && !op.attrs.flag(Attr::async) &&
          op.code != OpCode::await_previous_grid)
        acquires_.push_back(&op);
      if (releases(op)) releases_.push_back(&op);
      if (fills_channel(op)) fills_.push_back(&op);
      // `assign_layouts` has given the producer tiles of its own for a gather's indices.
      if (op.code != OpCode::async_gather && !for_gathers_.contains(&op)) continue;
      for (const Value* operand : op.operands) {
        if (!is_single(operand)) for_gathers_.insert(operand->op);
      }
    }
  }

  [[nodiscard]] Role of(Op& op) const {
    if (op.attrs.flag(Attr::role)) return op.attrs.get<Role>(Attr::role);
    if (op.attrs.flag(Attr::async)) return Role::sender;
    if (fills_channel(op)) return op.operands.back()->op->attrs.get<Role>(Attr::from);
    if (for_gathers_.contains(&op)) return Role::producer;
    switch (op.code) {
      case OpCode::producer_acquire:
      case OpCode::producer_commit:
      case OpCode::send: return op.operands[0]->op->attrs.get<Role>(Attr::from);
      case OpCode::consumer_wait:
      case OpCode::consumer_release:
      case OpCode::receive: return op.operands[0]->op->attrs.get<Role>(Attr::to);
      case OpCode::fence_async:
        return op.attrs.flag(Attr::global) ? Role::producer : Role::consumer;
      case OpCode::next_block:
        if (op.attrs.get<Schedule>(Attr::schedule) != Schedule::dynamic_persistent)
          return Role::any;
        return has_producer_ ? Role::producer : Role::consumer;
      case OpCode::await_previous_grid:
      case OpCode::enter_block: return Role::any;
      default: break;
    }
    if (op.has(kControl) || op.has(kTerminator)) return Role::any;
    const bool scalar = std::ranges::all_of(op.operands, is_single);
    if (!scalar) return Role::consumer;
    if (op.has(kPure)) return Role::any;
    if (!reads_constant_memory(op)) return Role::consumer;
    // After a release another kernel may overwrite it, under a role that lags. So one reads for
    // all.
    if (!precedes_any(op, releases_)) return Role::any;
    const bool feeds_producer =
        std::ranges::all_of(op.results,
                            [](const auto& result) { return is_single(result.get()); }) &&
        precedes_any(op, fills_);
    return feeds_producer ? Role::producer : Role::consumer;
  }

 private:
  /// Whether a role reads the same however early it gets to it.
  [[nodiscard]] bool reads_constant_memory(Op& op) const {
    return op.has(kReads) && !passes::has_side_effect(op) &&
           std::ranges::none_of(acquires_, [&](Op* x) { return order_.may_precede(*x, op); }) &&
           std::ranges::none_of(writes_, [&](const Value* array) {
             return origins_.may_overlap(array, op.operands[0]);
           });
  }

  [[nodiscard]] bool precedes_any(const Op& op, const std::vector<Op*>& others) const {
    return std::ranges::any_of(others, [&](Op* other) { return order_.may_precede(op, *other); });
  }

  passes::Origins origins_;
  passes::ProgramOrder order_;
  bool has_producer_;
  std::vector<const Value*> writes_;
  std::vector<Op*> acquires_;  // those that only the consumers make
  std::vector<Op*> releases_;
  std::vector<Op*> fills_;
  std::unordered_set<const Op*> for_gathers_;
};

/// Gives each role a copy of the program, and drops from it what the others run.
class Splitter {
 public:
  explicit Splitter(Kernel& kernel) : kernel_(kernel) {}

  void run() {
    Op& consumer = wrap_program();
    split(consumer);
    for (const auto& op : kernel_.body->ops) {
      if (op->attrs.flag(Attr::transfers)) return Cursor::at_start(consumer.region()).take(*op);
    }
  }

 private:
  void split(Op& consumer) {
    const Owners owners(kernel_, consumer.region());
    copies_[Role::consumer] = all_ops(consumer.region());
    for (Op* op : copies_[Role::consumer]) owners_.push_back(owners.of(*op));
    for (const Role role : owners_) {
      if (role == Role::any || copies_.contains(role)) continue;
      ValueMap values;
      Cursor before = Cursor::before(consumer);
      Op& copy = clone(consumer, before, values);
      copy.attrs = {{Attr::role, role}};
      copies_[role] = all_ops(copy.region());
    }
    if (copies_.size() == 1) return;

    uses_ = passes::find_uses(*kernel_.body);
    for (std::size_t i = 0; i < owners_.size(); ++i)
      sender_fills_ |= owners_[i] == Role::sender && fills_channel(*copies_[Role::consumer][i]);
    for (std::size_t i = 0; i < owners_.size(); ++i) {
      for (const auto& [role, ops] : copies_) {
        if (owners_[i] != Role::any && owners_[i] != role) leave_out(i, role);
      }
    }
    std::for_each(dropped_.rbegin(), dropped_.rend(), [](Op* op) { op->erase(); });
    passes::remove_dead_code(*kernel_.body);
    send_missing_values();
    passes::remove_dead_code(*kernel_.body);
  }

  /// A value that one role computes and another may turn out to need.
  struct Missing {
    Op* send;  // with no channel yet; it keeps the value alive
    Role from;
    Role to;
  };

  Op& wrap_program() {
    Region& body = *kernel_.body;
    Op& role =
        Cursor::before(body.terminator()).add(OpCode::role, {}, {}, {{Attr::role, Role::consumer}});
    Cursor at = Cursor::at_end(role.add_region(), kernel_.location);
    for (auto next = body.ops.begin(); next != role.position;) {
      Op& op = **next++;
      if (!declares_channel(op) && !holds_transfers(op)) at.take(op);
    }
    at.add(OpCode::yield);
    return role;
  }

  /// Leaves a placeholder for each result; most then prove to be dead.
  void leave_out(std::size_t i, Role role) {
    Op& own = *copies_[owners_[i]][i];
    Op& copy = *copies_[role][i];
    dropped_.push_back(&copy);
    // What the producer has waited for or drawn, the others may not run ahead of. The sender writes
    // only behind the consumers, and telling it of a wait would hold the producer while it copies.
    const bool follows = awaits_flag(own) &&
                         (role != Role::sender || sender_fills_ || uses_.contains(copy.result()));
    if (owners_[i] == Role::producer && (follows || own.code == OpCode::next_block))
      return hand_over(own, copy, add_channel(kernel_, owners_[i], role, own.location));
    for (std::size_t j = 0; j < copy.results.size(); ++j) {
      Op& placeholder = Cursor::before(copy).add(OpCode::undefined, {}, {copy.result(j)->type});
      swap_results(copy, j, placeholder, 0);
      if (!own.result(j)->type.is_tile() || !is_single(own.result(j))) continue;
      missing_[placeholder.result()] = {&Cursor::after(own).add(OpCode::send, {own.result(j)}),
                                        owners_[i], role};
    }
  }

  void hand_over(Op& own, Op& copy, Value* channel) {
    // An id that is drawn early is kept from idle CTAs, so wait until the last one was taken.
    if (own.code == OpCode::next_block)
      Cursor::before(own).add(OpCode::producer_acquire, {channel});
    Op& send = Cursor::after(own).add(OpCode::send, {channel});
    Op& receive = Cursor::before(copy).add(OpCode::receive, {channel});
    if (!uses_.contains(copy.result())) return;
    send.operands.push_back(own.result());
    receive.add_result(copy.result()->type);
    swap_results(copy, 0, receive, 0);
  }

  void send_missing_values() {
    for (Op* op : all_ops(*kernel_.body)) {
      if (op->code != OpCode::undefined) continue;
      const auto missing = missing_.extract(op->result());
      if (missing.empty()) continue;
      const auto [send, from, to] = missing.mapped();
      op->code = OpCode::receive;
      op->operands = {add_channel(kernel_, from, to, op->location)};
      send->operands.insert(send->operands.begin(), op->operands[0]);
    }
    for (const auto& [value, unneeded] : missing_) unneeded.send->erase();
  }

  Kernel& kernel_;
  std::map<Role, std::vector<Op*>> copies_;  // of the program's operations, in one order
  std::vector<Role> owners_;                 // in that order
  passes::Uses uses_;
  std::vector<Op*> dropped_;
  bool sender_fills_ = false;  // as a second producer, in a dependent launch
  std::unordered_map<const Value*, Missing> missing_;  // by placeholder
};

}  // namespace

void split_roles(Kernel& kernel) { Splitter(kernel).run(); }

}  // namespace tilewire::cuda
