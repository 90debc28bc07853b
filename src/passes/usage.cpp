#include "passes/usage.h"

#include "passes/copies.h"
#include "passes/origins.h"

namespace tilewire::passes {

using namespace ir;

bool polls_memory(const Op& op) {
  if (op.code != OpCode::loop) return false;
  bool polls = false;
  walk(op.region(), [&](const Op& inner) {
    polls = polls || inner.code == OpCode::test ||
            (inner.has(kReads) && inner.attrs.get<Order>(Attr::order) != Order::weak);
  });
  return polls;
}

Usage analyse_usage(const Kernel& kernel) {
  const Origins origins(kernel);
  Usage usage;
  usage.parameters.resize(kernel.body->arguments.size());
  walk(*kernel.body, [&](const Op& op) {
    if (op.has(kNeedsWorld) && usage.needs_world == nullptr) usage.needs_world = &op;
    usage.can_wait = usage.can_wait || op.has(kWaits) || polls_memory(op);
    usage.has_collectives = usage.has_collectives || op.has(kCollective);
    if (op.operands.empty()) return;
    if (op.code == OpCode::copy || op.code == OpCode::copy_array) {
      for (const Value* read : {source_of(op), rows_of(op)}) {
        for (const std::size_t index : origins.of(read).parameters)
          usage.parameters[index].read = true;
      }
    }
    if (op.operands[0]->type.is_team() || op.operands[0]->type.is_tile()) return;
    for (const std::size_t index : origins.of(op.operands[0]).parameters) {
      ParameterUsage& parameter = usage.parameters[index];
      parameter.read = parameter.read || op.has(kReads);
      parameter.as_raw_memory = parameter.as_raw_memory || op.code == OpCode::raw_memory ||
                                op.code == OpCode::strided_view;
      parameter.written = parameter.written || op.has(kWrites);
      parameter.counts_epoch = parameter.counts_epoch || op.code == OpCode::epoch;
      if (op.has(kNeedsWorld) && parameter.needs_symmetric == nullptr)
        parameter.needs_symmetric = &op;
    }
  });
  return usage;
}

}  // namespace tilewire::passes
