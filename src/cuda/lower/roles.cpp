#include <algorithm>
#include <unordered_set>
#include <utility>

#include "cuda/lower/effects.h"
#include "cuda/lower/passes.h"
#include "passes/dead_code.h"
#include "passes/flow.h"
#include "passes/origins.h"

// Both roles run the block's control flow, and meet at rings in the same order. Since the program
// before the split is one valid interleaving of the two, no number of stages can deadlock them.
namespace tilewire::cuda {
namespace {

using namespace ir;

enum class Direction : std::uint8_t { to_consumers, to_producer };

/// A ring for one scalar at a time.
Value* add_mailbox(Kernel& kernel, Direction direction, const Op& about) {
  return Cursor::at_start(*kernel.body, about.location)
      .value(OpCode::ring, {}, Type::ring(),
             {{Attr::bytes, 8},
              {Attr::arrivals, 1},
              {Attr::backward, direction == Direction::to_producer}});
}

/// A flag that only grows can be awaited early, if nothing asks what value was seen.
bool counts_up(const Op& op) {
  if (op.code != OpCode::signal || op.attrs.get<Combine>(Attr::combine) != Combine::add)
    return false;
  const Op* value = op.operands.back()->op;
  return value != nullptr && value->code == OpCode::constant &&
         std::in_range<std::uint16_t>(value->attrs.get(Attr::value));
}

enum class Side : std::uint8_t { producer, consumers, both };

class Splitter {
 public:
  Splitter(Kernel& kernel, const Plan& plan) : kernel_(kernel), plan_(plan), origins_(kernel) {
    walk(*kernel.body, [&](const Op& op) {
      if (op.has(kWrites)) writes_.push_back(op.operands[0]);
      synchronises_ = synchronises_ || acquires(op) || releases(op);
    });
  }

  void run() {
    Region& body = *kernel_.body;
    const bool has_producer = contains(body, OpCode::ring_reserve);
    const int copying = producer_threads();
    Op& consumers = Cursor::before(body.terminator())
                        .add(OpCode::role, {}, {}, {{Attr::threads, plan_.threads}});
    Cursor at = Cursor::at_end(consumers.add_region(), kernel_.location);
    for (auto next = body.ops.begin(); next != consumers.position;) {
      Op& op = **next++;
      if (op.code != OpCode::ring) at.take(op);
    }
    at.add(OpCode::yield);
    if (!has_producer) return;

    ops_ = all_ops(consumers.region());
    find_gathers_indices();
    for (const Op* op : ops_) sides_.push_back(side_of(*op));
    ValueMap copies;
    Cursor before = Cursor::before(consumers);
    Op& producer = clone(consumers, before, copies);
    producer.attrs = {{Attr::threads, copying}, {Attr::first_thread, plan_.threads}};
    trim_producer(producer.region());
    trim_consumers();
    passes::remove_dead_code(body);
    forward_missing_values(producer.region());
    const bool makes_calls = plan_.target.network == Network::called && uses_network(body);
    if (plan_.target.hopper() && plan_.threads == 2 * kWarpgroup && !makes_calls) {
      // Three warpgroups start with 168 registers a thread, 504 in all.
      const bool busy = copying > 1 || switches_maps() ||
                        contains(producer.region(), OpCode::wait) ||
                        contains(producer.region(), OpCode::wait_any);
      const int registers = busy && plan_.roomy_producer ? 72 : busy ? 56 : 40;
      producer.attrs.set({Attr::registers, registers});
      consumers.attrs.set({Attr::registers, (504 - registers) / 2});
    }
  }

 private:
  [[nodiscard]] bool switches_maps() const {
    return std::ranges::any_of(all_ops(*kernel_.body), [](const Op* op) {
      return op->code == OpCode::tma_load && !is_parameter(op->operands[0]);
    });
  }

  [[nodiscard]] int producer_threads() const {
    if (copies_by_thread(*kernel_.body)) return plan_.copying_threads();
    // It takes a warp to copy a tensor map out of shared memory.
    return kernel_.hints.maps_in_shared && switches_maps() ? kWarp : 1;
  }

  /// `assign_layouts` has given the producer tiles of its own for these.
  void find_gathers_indices() {
    for (std::size_t i = ops_.size(); i-- > 0;) {
      if (ops_[i]->code != OpCode::async_gather && !for_gathers_.contains(ops_[i])) continue;
      for (const Value* operand : ops_[i]->operands) {
        if (!is_single(operand)) for_gathers_.insert(operand->op);
      }
    }
  }

  [[nodiscard]] Side side_of(const Op& op) const {
    if (for_gathers_.contains(&op)) return Side::producer;
    switch (op.code) {
      case OpCode::ring_reserve:
      case OpCode::tma_load:
      case OpCode::async_copy:
      case OpCode::async_gather:
      case OpCode::ring_publish:
      case OpCode::receive: return Side::producer;
      case OpCode::fence_async:
        return op.attrs.flag(Attr::global) ? Side::producer : Side::consumers;
      case OpCode::wait:
      case OpCode::wait_any:
        return op.attrs.flag(Attr::in_producer) ? Side::producer : Side::consumers;
      case OpCode::next_block:
        return op.attrs.get<Schedule>(Attr::schedule) == Schedule::counted ? Side::producer
                                                                           : Side::both;
      case OpCode::enter_block: return Side::both;
      default: break;
    }
    if (op.has(kControl) || op.has(kTerminator)) return Side::both;
    const bool scalar = std::ranges::all_of(op.operands, is_single);
    return scalar && (op.has(kPure) || reads_constant_memory(op)) ? Side::both : Side::consumers;
  }

  /// Whether both roles are sure to read the same, whenever each gets to it.
  [[nodiscard]] bool reads_constant_memory(const Op& op) const {
    return op.has(kReads) && !passes::has_side_effect(op) && !synchronises_ &&
           std::ranges::none_of(writes_, [&](const Value* array) {
             return origins_.may_overlap(array, op.operands[0]);
           });
  }

  /// Leaves a placeholder for each of the consumers' values; most then prove to be dead.
  void trim_producer(Region& region) {
    const std::vector<Op*> copies = all_ops(region);
    const passes::Uses uses = passes::find_uses(*kernel_.body);
    std::vector<Op*> dropped;
    for (std::size_t i = 0; i < ops_.size(); ++i) {
      Op& copy = *copies[i];
      if (!copy.has(kTerminator) && sides_[i] == Side::consumers) {
        for (std::size_t j = 0; j < copy.results.size(); ++j) {
          Op& placeholder = Cursor::before(copy).add(OpCode::undefined, {}, {copy.result(j)->type});
          placeholders_[&placeholder] = missing_.size();
          swap_results(copy, j, placeholder, 0);
          missing_.push_back(ops_[i]->result(j));
        }
        dropped.push_back(&copy);
      } else if (awaits_flag(copy) ||
                 (copy.code == OpCode::next_block && sides_[i] == Side::producer)) {
        hand_to_consumers(copy, *ops_[i], uses.contains(ops_[i]->result()));
      }
    }
    std::for_each(dropped.rbegin(), dropped.rend(), [](Op* op) { op->erase(); });
    // Pins what the producer may turn out to need, until `forward_missing_values` knows.
    for (Value* value : missing_) {
      const bool sendable = value->type.is_tile() && value->type.size() == 1;
      sends_.push_back(sendable ? &Cursor::after(*value->op).add(OpCode::send, {value}) : nullptr);
    }
  }

  void hand_to_consumers(Op& copy, Op& original, bool with_value) {
    Value* mailbox = add_mailbox(kernel_, Direction::to_consumers, copy);
    // An id that is drawn early is kept from idle workers, so wait until the last one was taken.
    if (copy.code == OpCode::next_block) Cursor::before(copy).add(OpCode::ring_reserve, {mailbox});
    Op& send = Cursor::after(copy).add(OpCode::send, {mailbox});
    Op& receive = Cursor::before(original).add(OpCode::receive, {mailbox});
    if (!with_value) return;
    send.operands.push_back(copy.result());
    receive.add_result(original.result()->type);
    swap_results(original, 0, receive, 0);
  }

  void trim_consumers() {
    for (std::size_t i = ops_.size(); i-- > 0;) {
      if (sides_[i] == Side::producer) ops_[i]->erase();
    }
  }

  void forward_missing_values(Region& producer) {
    for (Op* placeholder : all_ops(producer)) {
      const auto found = placeholders_.find(placeholder);
      if (found == placeholders_.end()) continue;
      Op* send = std::exchange(sends_[found->second], nullptr);
      Value* mailbox = add_mailbox(kernel_, Direction::to_producer, *placeholder);
      send->operands.insert(send->operands.begin(), mailbox);
      placeholder->code = OpCode::receive;
      placeholder->operands = {mailbox};
    }
    for (Op* send : sends_) {
      if (send != nullptr) send->erase();
    }
    passes::remove_dead_code(*kernel_.body);
  }

  Kernel& kernel_;
  const Plan& plan_;
  passes::Origins origins_;
  std::vector<const Value*> writes_;
  bool synchronises_ = false;
  std::vector<Op*> ops_;  // the consumers', before any is dropped
  std::unordered_set<const Op*> for_gathers_;
  std::vector<Side> sides_;
  Values missing_;          // the consumers' values that have placeholders
  std::vector<Op*> sends_;  // for each of those
  std::unordered_map<const Op*, std::size_t> placeholders_;  // with their places in both
};

}  // namespace

void order_producer(Kernel& kernel, Remarks& remarks) {
  const passes::Origins origins(kernel);
  const passes::ProgramOrder order(*kernel.body);
  const passes::Uses uses = passes::find_uses(*kernel.body);
  const std::vector<Op*> ops = all_ops(*kernel.body);
  std::vector<Op*> reads = ops;
  std::erase_if(reads, [](const Op* op) { return !fills_ring(*op); });
  const auto precedes_a_read = [&](const Op& op, const auto& matters) {
    return std::ranges::any_of(
        reads, [&](Op* read) { return matters(*read) && order.may_precede(op, *read); });
  };
  const auto fence = [](Cursor at) { at.add(OpCode::fence_async, {}, {}, {{Attr::global, true}}); };
  const bool tma = contains(*kernel.body, OpCode::tma_load);

  for (Op* op : ops) {
    if (!awaits_flag(*op) || !precedes_a_read(*op, fills_ring)) continue;
    op->attrs.set({Attr::in_producer, true});
    reads.push_back(op);
    if (tma) fence(Cursor::after(*op));
  }
  for (Op* op : ops) {
    if (op->attrs.flag(Attr::in_producer)) continue;
    // A store by TMA is only complete at the wait that names its array.
    const bool completes =
        op->code == OpCode::store_wait && !op->operands.empty() && op->operands[0]->type.is_array();
    const bool writes = completes || (op->has(kWrites) && op->code != OpCode::tma_store);
    const auto depends = [&](const Op& read) {
      if (acquires(*op)) return true;
      if (counts_up(*op) && read.code == OpCode::wait && !uses.contains(read.result()) &&
          read.attrs.get<Compare>(Attr::compare) <= Compare::gt) {
        return false;
      }
      return writes && origins.may_overlap(op->operands[0], read.operands[0]);
    };
    if (!precedes_a_read(*op, depends)) continue;
    remarks.add(*op, "the loads after this line cannot start before it");
    Value* mailbox = add_mailbox(kernel, Direction::to_producer, *op);
    Cursor at = Cursor::after(*op);
    at.add(OpCode::send, {mailbox});
    at.add(OpCode::receive, {mailbox});
    if (tma) fence(at);
  }
}

void split_roles(Kernel& kernel, const Plan& plan) { Splitter(kernel, plan).run(); }

}  // namespace tilewire::cuda
