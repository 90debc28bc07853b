#include <algorithm>

#include "cuda/analysis/collectives.h"
#include "cuda/analysis/effects.h"
#include "cuda/lower/passes.h"
#include "cuda/lower/rewriting.h"
#include "passes/flow.h"
#include "passes/usage.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

/// What a loop holds that bears on when it may be stopped.
struct LoopBody {
  LoopBody(const Op& loop, const passes::Uses& uses) {
    walk(loop.region(), [&](Op& op) {
      const bool ordered = op.has(kReads) && op.attrs.get<Order>(Attr::order) != Order::weak;
      if ((ordered || op.code == OpCode::test) && uses.contains(op.result())) polls.push_back(&op);
      if (awaits_flag(op)) waits.push_back(&op);
      falls_through = falls_through || op.has(kWaits) || op.code == OpCode::assert_;
      works = works || op.has(kWaits) || (op.has(kWrites) && !op.has(kReads)) ||
              op.code == OpCode::consumer_wait;
    });
  }

  std::vector<Op*> polls;
  std::vector<Op*> waits;
  bool falls_through = false;  // something that a failure no longer stops
  bool works = false;
};

/// In a dead world waits fall through, so a loop around one could spin for ever. A loop that only
/// polls is itself a wait, and has a deadline. One that also works may take as long as it needs, so
/// its time starts again whenever a poll gives something new, or a wait is for something new.
void bound_loops(Kernel& kernel) {
  const passes::Uses uses = passes::find_uses(*kernel.body);
  for (Op* loop : all_ops(*kernel.body)) {
    // A CTA that left the transfers early would not wrap their counter.
    if (loop->code != OpCode::loop || holds_transfers(*loop)) continue;
    const LoopBody body(*loop, uses);
    if (!body.falls_through && !passes::polls_memory(*loop)) continue;
    Value* watch = Cursor::before(*loop).value(OpCode::clock, {}, Type::scalar(DType::uint64));
    Cursor at = Cursor::at_start(loop->region(), loop->location);
    break_if(at,
             at.value(OpCode::give_up, {watch}, Type::scalar(DType::bool_),
                      {{Attr::no_deadline, body.polls.empty()}}),
             *loop);
    if (!body.works || body.polls.empty()) continue;
    for (Op* poll : body.polls) Cursor::after(*poll).add(OpCode::observe, {watch, poll->result()});
    for (Op* wait : body.waits) {
      for (std::size_t i = 1; i < wait->operands.size(); ++i)
        Cursor::before(*wait).add(OpCode::observe, {watch, wait->operands[i]});
    }
  }
}

/// The operands of a `claim_slot` for each team that the collectives may be given.
std::vector<Values> teams_of(const std::vector<Op*>& collectives, const Region& body) {
  std::vector<Values> teams;
  if (std::ranges::any_of(collectives, [](const Op* op) { return team_of(*op) == nullptr; }))
    teams.emplace_back();
  for (const auto& parameter : body.arguments) {
    const auto may_take_it = [&](const Op* op) {
      const Value* team = team_of(*op);
      const bool is_chosen = team != nullptr && team->region != &body;
      return team == parameter.get() || (is_chosen && team->type == parameter->type);
    };
    if (std::ranges::any_of(collectives, may_take_it)) teams.push_back({parameter.get()});
  }
  return teams;
}

/// A block holds its slots of the scratch from its first collective to its last, or to its end if
/// that may have a barrier to complete.
void claim_slots(const Kernel& kernel) {
  const Region& body = *kernel.body;
  std::vector<Op*> collectives = all_ops(body);
  std::erase_if(collectives, [](const Op* op) { return !op->has(kCollective); });
  if (collectives.empty()) return;
  Op& end = splits_barriers(body)
                ? body.terminator()
                : **std::next(passes::ancestor_in(body, *collectives.back())->position);

  // Only a cooperative block may wait for a later one, which may in turn be waiting for the slot.
  bool may_share = true;
  const passes::ProgramOrder order(body);
  walk(body, [&](const Op& op) {
    const bool waits = awaits_flag(op) || passes::polls_memory(op);
    if (kernel.hints.cooperative && waits && order.index(op) < order.index(end)) may_share = false;
  });

  Cursor first = Cursor::before(*passes::ancestor_in(body, *collectives.front()));
  first.set_location(collectives.front()->location);
  Cursor last = Cursor::before(end);
  last.set_location(collectives.back()->location);
  for (const Values& team : teams_of(collectives, body)) {
    first.add(OpCode::claim_slot, team, {}, {{Attr::shares_slot, may_share}});
    last.add(OpCode::release_slot, team);
  }
}

/// Whether some blocks may go round a pipelined loop more often than others, or round another one.
bool has_uneven_blocks(const Kernel& kernel) {
  return std::ranges::any_of(all_ops(*kernel.body), [](const Op* op) {
    const auto loads = [](const auto& branch) {
      return contains(*branch, OpCode::producer_acquire);
    };
    if (op->code == OpCode::if_)
      return std::ranges::all_of(op->regions, loads) && passes::varies_by_block(op->operands[0]);
    const Op* loop = op->code == OpCode::producer_acquire ? passes::loop_around(*op) : nullptr;
    return loop != nullptr && (loop->code != OpCode::for_ ||
                               std::any_of(loop->operands.begin(), loop->operands.begin() + 3,
                                           passes::varies_by_block));
  });
}

}  // namespace

Schedule schedule_blocks(Kernel& kernel, const Plan& plan) {
  const passes::Usage usage = passes::analyse_usage(kernel);
  if (plan.target.n_pes > 0) bound_loops(kernel);
  claim_slots(kernel);
  // The CTA that draws the last id also counts the epoch, so that too needs the counter.
  const bool in_order = usage.can_wait || contains(*kernel.body, OpCode::epoch) ||
                        contains(*kernel.body, OpCode::next_transfer);
  if (!in_order && !contains(*kernel.body, OpCode::channel)) return Schedule::direct;
  // At a fixed stride, some CTAs would get more than their share of long blocks, and one that other
  // work keeps from its SM would hold up all of its own. Large tiles hide a draw from the counter.
  const int ctas = kernel.hints.num_ctas;
  const bool is_worth_drawing =
      (ctas == 1 && plan.threads > kWarpgroup) || (ctas <= 1 && has_uneven_blocks(kernel));
  const bool balances = is_worth_drawing && !contains(*kernel.body, OpCode::launch_next_grid);
  const bool is_dynamic = in_order || balances;
  const Schedule schedule = is_dynamic ? Schedule::dynamic_persistent : Schedule::static_persistent;

  std::vector<Op*> work;
  for (const auto& op : kernel.body->ops) {
    if (!declares_channel(*op) && !holds_transfers(*op) && !op->has(kTerminator))
      work.push_back(op.get());
  }
  Op& loop = Cursor::before(kernel.body->terminator()).add(OpCode::loop);
  loop.location = kernel.location;
  Cursor at = Cursor::at_end(loop.add_region(), kernel.location);
  Value* id = at.value(OpCode::next_block, {}, Type::scalar(DType::int32),
                       {{Attr::schedule, schedule}, {Attr::any_order, is_dynamic && !in_order}});
  id->name = "block";
  break_if(at, is_below(at, id, at.constant(id->type, 0)), loop);
  at.add(OpCode::enter_block, {id});
  for (Op* op : work) at.take(*op);

  at.add(OpCode::continue_);
  return schedule;
}

}  // namespace tilewire::cuda
