#include <algorithm>
#include <utility>

#include "cuda/analysis/effects.h"
#include "cuda/lower/passes.h"
#include "cuda/lower/pipeline/channels.h"
#include "passes/flow.h"
#include "passes/origins.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

/// A flag that only grows can be awaited early, if nothing asks what value was seen.
bool counts_up(const Op& op) {
  if (op.code != OpCode::signal || op.attrs.get<Combine>(Attr::combine) != Combine::add)
    return false;
  const Op* value = op.operands.back()->op;
  return value != nullptr && value->code == OpCode::constant &&
         std::in_range<std::uint16_t>(value->attrs.get(Attr::value));
}

}  // namespace

void order_producer(Kernel& kernel, Remarks& remarks) {
  const passes::Origins origins(kernel);
  const passes::ProgramOrder order(*kernel.body);
  const passes::Uses uses = passes::find_uses(*kernel.body);
  std::vector<Op*> ops = all_ops(*kernel.body);
  std::erase_if(ops, [](const Op* op) { return op->attrs.flag(Attr::async); });
  std::vector<Op*> reads = ops;
  std::erase_if(reads, [](const Op* op) { return !fills_channel(*op); });
  const auto precedes_a_read = [&](const Op& op, const auto& matters) {
    return std::ranges::any_of(
        reads, [&](Op* read) { return matters(*read) && order.may_precede(op, *read); });
  };
  const auto fence = [](Cursor at) { at.add(OpCode::fence_async, {}, {}, {{Attr::global, true}}); };
  const bool tma = contains(*kernel.body, OpCode::tma_load);

  for (Op* op : ops) {
    if (!awaits_flag(*op) || !precedes_a_read(*op, fills_channel)) continue;
    op->attrs.set({Attr::role, Role::producer});
    reads.push_back(op);
    if (tma) fence(Cursor::after(*op));
  }
  for (Op* op : ops) {
    if (op->attrs.get<Role>(Attr::role) == Role::producer) continue;
    if (op->code == OpCode::await_previous_grid) continue;  // every role makes it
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
    Value* channel = add_channel(kernel, Role::consumer, Role::producer, op->location);
    Cursor at = Cursor::after(*op);
    at.add(OpCode::send, {channel});
    at.add(OpCode::receive, {channel});
    if (tma) fence(at);
  }
}

}  // namespace tilewire::cuda
