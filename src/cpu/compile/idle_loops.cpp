#include "cpu/compile/idle_loops.h"

#include <algorithm>

namespace tilewire::cpu {
namespace {

using ir::Op;
using ir::OpCode;
using Truths = std::unordered_map<const ir::Value*, bool>;

/// The terminator that `region` comes to, given `truths`. Null if that depends on anything else, or
/// if an operation on the way has an effect.
const Op* quiet_end(const ir::Region& region, Truths& truths) {
  for (const auto& op : region.ops) {
    if (op->has(ir::kTerminator)) return op.get();
    const auto known = op->operands.empty() ? truths.end() : truths.find(op->operands[0]);
    if (op->code == OpCode::if_) {
      if (known == truths.end()) return nullptr;
      const Op* end = quiet_end(op->region(known->second ? 0 : 1), truths);
      if (end == nullptr || end->code != OpCode::yield) return end;
    } else if (op->code == OpCode::bit_not && known != truths.end()) {
      truths.emplace(op->result(), !known->second);
    } else if (!op->has(ir::kPure) &&
               (op->code != OpCode::test || !truths.contains(op->result()))) {
      return nullptr;
    }
  }
  return nullptr;
}

bool leads_to(const Op& test, bool passes, OpCode terminator) {
  Truths truths{{test.result(), passes}};
  const Op* end = quiet_end(*test.parent, truths);
  return end != nullptr && end->code == terminator;
}

bool is_idle(const Op& test) {
  const ir::Region& body = *test.parent;
  return body.parent != nullptr && body.parent->code == OpCode::loop && body.arguments.empty() &&
         leads_to(test, false, OpCode::continue_) && leads_to(test, true, OpCode::break_);
}

}  // namespace

void turn_idle_loops_into_waits(ir::Kernel& kernel) {
  for (Op* op : ir::all_ops(*kernel.body)) {
    if (op->code != OpCode::test || !is_idle(*op)) continue;
    ir::Cursor cursor = ir::Cursor::before(*op);
    cursor.value(OpCode::wait, op->operands, op->operands.back()->type, op->attrs);
    ir::replace_uses(*op->parent, {{op->result(), cursor.constant(op->result()->type, 1)}});
    op->erase();
  }
}

}  // namespace tilewire::cpu
