#include "cuda/lower/effects.h"
#include "cuda/lower/passes.h"
#include "passes/flow.h"
#include "passes/usage.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

void break_if(Cursor& at, Value* condition, const Op& loop) {
  Op& branch = at.add(OpCode::if_, {condition});
  Cursor then = Cursor::at_end(branch.add_region(), at.location());
  Values results;
  for (const auto& result : loop.results)
    results.push_back(then.value(OpCode::undefined, {}, result->type));
  then.add(OpCode::break_, results);
  Cursor::at_end(branch.add_region(), at.location()).add(OpCode::yield);
}

/// In a dead world waits fall through, so a loop around one could spin for ever. A loop that only
/// polls is itself a wait, and has a deadline; one that also works may take as long as it needs.
void bound_loops(Kernel& kernel) {
  for (Op* loop : all_ops(*kernel.body)) {
    if (loop->code != OpCode::loop) continue;
    bool waits = false;
    bool works = false;
    walk(loop->region(), [&](const Op& op) {
      waits = waits || op.has(kWaits);
      works = works || (op.has(kWrites) && !op.has(kReads)) || op.code == OpCode::ring_acquire;
    });
    if (!waits && !passes::polls_memory(*loop)) continue;
    Value* watch = Cursor::before(*loop).value(OpCode::clock, {}, Type::scalar(DType::uint64));
    Cursor at = Cursor::at_start(loop->region(), loop->location);
    break_if(at,
             at.value(OpCode::give_up, {watch}, Type::scalar(DType::bool_),
                      {{Attr::unchecked, waits || works}}),
             *loop);
  }
}

/// A block holds its slot of the scratch from its first collective to its last.
void claim_slots(const Region& body) {
  std::vector<Op*> holders;
  walk(body, [&](Op& op) {
    if (op.code == OpCode::all_reduce) holders.push_back(passes::ancestor_in(body, op));
  });
  if (holders.empty()) return;
  Cursor at = Cursor::before(*holders.front());
  at.add(OpCode::start_rounds, {at.value(OpCode::claim_slot, {}, Type::scalar(DType::uint32))});
  Cursor::after(*holders.back()).add(OpCode::release_slot);
}

}  // namespace

Schedule schedule_blocks(Kernel& kernel, const Plan& plan) {
  const passes::Usage usage = passes::analyse_usage(kernel);
  if (plan.target.n_pes > 0) bound_loops(kernel);
  claim_slots(*kernel.body);
  // The worker that draws the last id also counts the epoch, so that too needs the counter.
  const bool counted = usage.can_wait || contains(*kernel.body, OpCode::epoch);
  if (!counted && !contains(*kernel.body, OpCode::ring)) return Schedule::direct;
  const Schedule schedule = counted ? Schedule::counted : Schedule::strided;

  std::vector<Op*> work;
  for (const auto& op : kernel.body->ops) {
    if (op->code != OpCode::ring && !op->has(kTerminator)) work.push_back(op.get());
  }
  Op& loop = Cursor::before(kernel.body->terminator()).add(OpCode::loop);
  loop.location = kernel.location;
  Cursor at = Cursor::at_end(loop.add_region(), kernel.location);
  Value* id =
      at.value(OpCode::next_block, {}, Type::scalar(DType::int32), {{Attr::schedule, schedule}});
  id->name = "block";
  break_if(at,
           at.value(OpCode::compare, {id, at.constant(id->type, 0)}, Type::scalar(DType::bool_),
                    {{Attr::compare, Compare::lt}}),
           loop);
  at.add(OpCode::enter_block, {id});
  for (Op* op : work) at.take(*op);

  at.add(OpCode::continue_);

  // The next launch on the stream shares the counter, so it may not start early.
  for (Op* op : all_ops(loop.region())) {
    if (counted && op->code == OpCode::launch_next_grid) op->erase();
  }
  return schedule;
}

}  // namespace tilewire::cuda
