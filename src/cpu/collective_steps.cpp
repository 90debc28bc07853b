#include <algorithm>

#include "cpu/meetings.h"
#include "cpu/steps.h"
#include "cpu/team_operand.h"
#include "cpu/world_state.h"
#include "support/format.h"

namespace tilewire::cpu {
namespace {

using ir::OpCode;
using Kind = Collective::Kind;

class MeetingWait final : public Wait {
 public:
  explicit MeetingWait(std::shared_ptr<Meeting> awaited) : meeting(std::move(awaited)) {}
  ~MeetingWait() override { meeting->abandon(); }

  [[nodiscard]] bool is_over() const override { return meeting->is_over(); }
  [[nodiscard]] std::string describe() const override { return meeting->describe(); }

  const std::shared_ptr<Meeting> meeting;
};

/// `find` gives the meeting, and is called only the first time that the step runs.
template <class Find>
Outcome await_meeting(Block& block, Find find) {
  if (!block.wait) block.wait = std::make_unique<MeetingWait>(find());
  const Meeting& meeting = *static_cast<MeetingWait&>(*block.wait).meeting;
  if (!meeting.is_over()) return Outcome::park;
  meeting.throw_if_disputed();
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
    World::State& world = *block.launch->world;
    world.quiet();
    const std::shared_ptr<Meeting> meeting = world.meetings().attend(block, {&collective, team});
    if (meeting->is_over()) meeting->throw_if_disputed();
    block.arrivals.push_back({team.id, meeting});
    return Outcome::next;
  };
}

Step await_arrivals_step(const ir::Op& op) {
  return [operand = TeamOperand(op)](Block& block, const Slot* slots) {
    return await_meeting(block, [&] {
      const auto arrival = find_arrival(block, operand.read(block, slots));
      if (arrival == block.arrivals.end()) {
        throw Error(ErrorKind::comm, "await_arrivals() needs an arrive() of this block before it");
      }
      std::shared_ptr<Meeting> meeting = std::move(arrival->meeting);
      block.arrivals.erase(arrival);
      return meeting;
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
      const Outcome outcome = await_meeting(block, [&] { return block.arrivals.back().meeting; });
      if (outcome == Outcome::park) return outcome;
    }
    return Outcome::next;
  };
}

Step collective_step(const ir::Op& op, Loop combine, int width) {
  return [collective = collective_of(op, combine, width), operand = TeamOperand(op)](
             Block& block, const Slot* slots) {
    return await_meeting(block, [&] {
      Call call{&collective, operand.read(block, slots), -1, block.at(slots[1]),
                block.at(slots[0])};
      if (collective.kind == Kind::broadcast) {
        call.root = block.get<std::int32_t>(slots[2]);
        require_member("root", call.root, call.team);
      }
      return block.launch->world->meetings().attend(block, call);
    });
  };
}

}  // namespace tilewire::cpu
