#include "cuda/lower/effects.h"
#include "cuda/lower/passes.h"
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

void bound_polling_loops(Kernel& kernel) {
  for (Op* loop : all_ops(*kernel.body)) {
    if (!passes::polls_memory(*loop)) continue;
    Value* start = Cursor::before(*loop).value(OpCode::clock, {}, Type::scalar(DType::uint64));
    Cursor at = Cursor::at_start(loop->region(), loop->location);
    break_if(at, at.value(OpCode::give_up, {start}, Type::scalar(DType::bool_)), *loop);
  }
}

}  // namespace

Schedule schedule_blocks(Kernel& kernel, const Plan& plan) {
  const passes::Usage usage = passes::analyse_usage(kernel);
  if (plan.target.n_pes > 0) bound_polling_loops(kernel);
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
  if (usage.has_collectives)
    at.add(OpCode::start_rounds, {at.value(OpCode::claim_slot, {}, Type::scalar(DType::uint32))});
  for (Op* op : work) at.take(*op);
  if (usage.has_collectives) at.add(OpCode::release_slot);
  at.add(OpCode::continue_);

  // The next launch on the stream shares the counter, so it may not start early.
  for (Op* op : all_ops(loop.region())) {
    if (counted && op->code == OpCode::launch_next_grid) op->erase();
  }
  return schedule;
}

}  // namespace tilewire::cuda
