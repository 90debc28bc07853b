#include <algorithm>

#include "cpu/steps/collective_matcher.h"
#include "cpu/steps/steps.h"
#include "cpu/steps/team_operand.h"
#include "cpu/world_state.h"
#include "support/format.h"

namespace tilewire::cpu {
namespace {

using ir::OpCode;
using Kind = Collective::Kind;

class CollectiveWait final : public Wait {
 public:
  explicit CollectiveWait(std::shared_ptr<PendingCollective> awaited)
      : pending(std::move(awaited)) {}
  ~CollectiveWait() override { pending->abandon(); }

  [[nodiscard]] bool is_over() const override { return pending->is_over(); }
  [[nodiscard]] std::string describe() const override { return pending->describe(); }

  const std::shared_ptr<PendingCollective> pending;
};

/// `find` gives the collective, and is called only the first time that the step runs.
template <class Find>
Outcome await_collective(Block& block, Find find) {
  if (!block.wait) block.wait = std::make_unique<CollectiveWait>(find());
  const PendingCollective& pending = *static_cast<CollectiveWait&>(*block.wait).pending;
  if (!pending.is_over()) return Outcome::park;
  pending.throw_if_mismatched();
  block.wait = nullptr;
  return Outcome::next;
}

Collective collective_of(const ir::Op& op, Loop combine, int width) {
  const Kind kind = op.code == OpCode::all_reduce       ? Kind::all_reduce
                    : op.code == OpCode::pe_broadcast   ? Kind::broadcast
                    : op.code == OpCode::all_gather     ? Kind::all_gather
                    : op.code == OpCode::reduce_scatter ? Kind::reduce_scatter
                                                        : Kind::all_to_all;
  constexpr std::array kOperations{"sum", "set", "min", "max", "and", "or", "xor", "prod"};
  const ir::Type& tile = op.operands[0]->type;
  const std::string signature = format(
      "{}({}[{}]{})", kind == Kind::broadcast ? "broadcast" : ir::info(op.code).name,
      name(tile.dtype), join(tile.shape),
      combine != nullptr ? format(", op='{}'", kOperations.at(op.attrs.get(ir::Attr::combine)))
                         : "");
  const bool takes_rows = kind == Kind::reduce_scatter || kind == Kind::all_to_all;
  const std::int64_t elements = tile.size() / (takes_rows ? tile.shape[0] : 1);
  return {.kind = kind,
          .signature = signature,
          .site = at_line(op.location),
          .row_elements = elements,
          .row_bytes = static_cast<std::size_t>(elements * width),
          .result_bytes = static_cast<std::size_t>(op.result()->type.size() * width),
          .combine = combine};
}

auto find_arrival(Block& block, const ir::Team& team) {
  return std::ranges::find(block.arrivals, team.id, &Arrival::team);
}

Step arrive_step(const ir::Op& op) {
  return [collective = Collective{Kind::barrier, "barrier()", at_line(op.location)},
          operand = TeamOperand(op)](Block& block, const Slot* slots) {
    const ir::Team team = operand.read(block, slots);
    if (find_arrival(block, team) != block.arrivals.end()) {
      throw Error(ErrorKind::comm,
                  "this block has called arrive() already; call await_arrivals() before the next");
    }
    WorldState& world = *block.launch->world;
    world.quiet();
    const std::shared_ptr<PendingCollective> pending =
        world.collectives->post(block, {&collective, team});
    if (pending->is_over()) pending->throw_if_mismatched();
    block.arrivals.push_back({team.id, pending});
    return Outcome::next;
  };
}

Step await_arrivals_step(const ir::Op& op) {
  return [operand = TeamOperand(op)](Block& block, const Slot* slots) {
    return await_collective(block, [&] {
      const auto arrival = find_arrival(block, operand.read(block, slots));
      if (arrival == block.arrivals.end()) {
        throw Error(ErrorKind::comm, "await_arrivals() needs an arrive() of this block before it");
      }
      std::shared_ptr<PendingCollective> pending = std::move(arrival->pending);
      block.arrivals.erase(arrival);
      return pending;
    });
  };
}

}  // namespace

Step barrier_step(const ir::Op& op) {
  return op.code == OpCode::arrive ? arrive_step(op) : await_arrivals_step(op);
}

Step close_barriers_step() {
  return [](Block& block, const Slot* /*slots*/) {
    for (; !block.arrivals.empty(); block.arrivals.pop_back()) {
      const Outcome outcome =
          await_collective(block, [&] { return block.arrivals.back().pending; });
      if (outcome == Outcome::park) return outcome;
    }
    return Outcome::next;
  };
}

Step collective_step(const ir::Op& op, Loop combine, int width) {
  return [collective = collective_of(op, combine, width), operand = TeamOperand(op)](
             Block& block, const Slot* slots) {
    return await_collective(block, [&] {
      Call call{&collective, operand.read(block, slots), -1, block.at(slots[1]),
                block.at(slots[0])};
      if (collective.kind == Kind::broadcast) {
        call.root = block.get<std::int32_t>(slots[2]);
        require_member("root", call.root, call.team);
      }
      return block.launch->world->collectives->post(block, call);
    });
  };
}

}  // namespace tilewire::cpu
