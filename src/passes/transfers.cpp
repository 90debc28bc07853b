#include "passes/transfers.h"

#include <algorithm>

#include "passes/origins.h"
#include "passes/recompute.h"
#include "support/format.h"

namespace tilewire::passes {
namespace {

using namespace ir;

const Type kInt = Type::scalar(DType::int32);

Value* compare(Cursor& at, Compare how, Value* x, Value* y) {
  return at.value(OpCode::compare, {x, y}, Type::scalar(DType::bool_), {{Attr::compare, how}});
}

/// Moves `ops` into a new branch. Unless they end in a terminator, the branch yields.
void enclose(Cursor& at, Value* condition, const std::vector<Op*>& ops) {
  Op& branch = at.add(OpCode::if_, {condition});
  Cursor then = Cursor::at_end(branch.add_region(), at.location());
  for (Op* op : ops) then.take(*op);
  if (ops.empty() || !ops.back()->has(kTerminator)) then.add(OpCode::yield);
  Cursor::at_end(branch.add_region(), at.location()).add(OpCode::yield);
}

std::vector<Op*> ops_in(const Region& region) {
  std::vector<Op*> ops;
  for (const auto& op : region.ops) ops.push_back(op.get());
  return ops;
}

void refuse_the_blocks_own(const Op& loop) {
  const auto refuse = [](const Op& user, const char* what) {
    throw Error(
        ErrorKind::type,
        std::string("A transfer belongs to the launch and to no block, so it cannot ") + what,
        user.location);
  };
  const auto check = [&](const Op& user, const Value* operand) {
    if (varies_by_block(operand))
      refuse(user, "use a block's id, or what a block has loaded or got from a branch or a loop");
  };
  check(loop, loop.operands[1]);
  for_each_capture(loop, check);
  walk(loop.region(), [&](const Op& op) {
    if (op.code == OpCode::block_id) refuse(op, "use a block's id");
    if (op.has(kCollective)) refuse(op, "join a collective");
    if (op.code == OpCode::mma) refuse(op, "multiply matrices");
  });
}

/// Every channel's first transfer asks its flags for the epoch.
void refuse_shared_flags(const Kernel& kernel, const std::vector<Op*>& loops) {
  const Origins origins(kernel);
  Values flags;
  for (const Op* loop : loops) {
    walk(loop->region(), [&](const Op& op) {
      if (op.code != OpCode::epoch || std::ranges::count(flags, op.operands[0]) > 0) return;
      for (const Value* other : flags) {
        if (!is_parameter(other) || !origins.may_overlap(other, op.operands[0])) continue;
        throw Error(ErrorKind::argument_value,
                    format("{} and {} are the flags of one channel; give each channel of a launch "
                           "a name of its own",
                           other->name, op.operands[0]->name),
                    op.location);
      }
      flags.push_back(op.operands[0]);
    });
  }
}

/// Returns false, having done nothing, if an input of `op` changes in `loop`.
bool hoist(Op& op, Op& loop) {
  bool varies = std::ranges::any_of(op.operands, [&](Value* x) { return varies_in(x, loop); });
  for_each_capture(op, [&](Op&, const Value* x) { varies = varies || varies_in(x, loop); });
  if (varies) return false;
  Cursor at = Cursor::before(loop);
  ValueMap copies;
  const auto bring = [&](Op&, Value*& operand) {
    operand = recompute(operand, at, copies, [&](Value* x) { return !is_defined_in(x, loop); });
  };
  for (Value*& operand : op.operands) bring(op, operand);
  for_each_capture(op, bring);
  at.take(op);
  return true;
}

}  // namespace

Op* join_transfers(Kernel& kernel) {
  std::vector<Op*> loops = all_ops(*kernel.body);
  std::erase_if(loops, [](const Op* op) { return !op->attrs.flag(Attr::transfers); });
  if (loops.empty()) return nullptr;
  for (const Op* loop : loops) refuse_the_blocks_own(*loop);
  refuse_shared_flags(kernel, loops);

  Cursor top = Cursor::at_start(*kernel.body, loops[0]->location);
  ValueMap copies;
  Values ends{top.constant(kInt, 0)};
  for (const Op* loop : loops) {
    Value* count = recompute(loop->operands[1], top, copies, is_parameter);
    count = top.value(OpCode::max, {count, ends[0]}, kInt);
    ends.push_back(top.value(OpCode::add, {ends.back(), count}, kInt));
  }
  Op& joined = top.add(OpCode::for_, {ends[0], ends.back(), top.constant(kInt, 1)}, {},
                       {{Attr::transfers, true}});
  Value* number = joined.add_region().add_argument(kInt, "transfer");
  Cursor at = Cursor::at_end(joined.region(), joined.location);
  for (std::size_t i = 0; i < loops.size(); ++i) {
    const Region& body = loops[i]->region();
    replace_uses(body, {{body.argument(0), at.value(OpCode::sub, {number, ends[i]}, kInt)}});
    enclose(at, compare(at, Compare::lt, number, ends[i + 1]), ops_in(body));
    loops[i]->erase();
  }
  at.add(OpCode::continue_);
  make_self_contained(joined);
  walk(joined.region(), [](Op& op) {
    for (const Attr of_blocks : {Attr::async, Attr::speculative}) op.attrs.set({of_blocks, false});
  });
  return &joined;
}

void make_self_contained(Op& loop) {
  Cursor at = Cursor::at_start(loop.region(), loop.location);
  ValueMap copies;
  for_each_capture(
      loop, [&](Op&, Value*& operand) { operand = recompute(operand, at, copies, is_parameter); });
}

void give_to_first_block(Op& transfers) {
  const OpList& ops = transfers.parent->ops;
  std::vector<Op*> work;
  std::for_each(std::next(transfers.position), std::prev(transfers.parent->ops.end()),
                [&](const auto& op) { work.push_back(op.get()); });
  Cursor at = Cursor::before(*ops.back());
  const auto over_axes = [&](OpCode query, OpCode combine) {
    Value* result = at.value(query, {}, kInt);
    for (const int axis : {1, 2})
      result = at.value(combine, {result, at.value(query, {}, kInt, {{Attr::axis, axis}})}, kInt);
    return result;
  };
  Value* zero = at.constant(kInt, 0);
  enclose(at, compare(at, Compare::eq, over_axes(OpCode::block_id, OpCode::max), zero),
          {&transfers});
  enclose(at, compare(at, Compare::gt, over_axes(OpCode::grid_size, OpCode::min), zero), work);
}

void hoist_speculative(Region& body) {
  for (Op* op : all_ops(body)) {
    if (!op->attrs.flag(Attr::speculative)) continue;
    for (Op* loop = loop_around(*op); loop != nullptr && hoist(*op, *loop);)
      loop = loop_around(*op);
    op->attrs.set({Attr::speculative, false});
  }
}

}  // namespace tilewire::passes
