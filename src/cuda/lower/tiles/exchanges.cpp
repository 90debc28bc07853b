#include <algorithm>

#include "cuda/analysis/access_layouts.h"
#include "cuda/analysis/effects.h"
#include "cuda/analysis/element_bits.h"
#include "cuda/analysis/shared_layouts.h"
#include "cuda/lower/passes.h"
#include "passes/flow.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

/// Whether, of the threads that hold copies, only the first gets the result.
bool gives_one_copy(const Op& op) {
  switch (op.code) {
    case OpCode::atomic:
    case OpCode::atomic_cas:
    case OpCode::wait:
    case OpCode::wait_any:
    case OpCode::next_transfer:
    case OpCode::test: return true;
    case OpCode::load: return op.attrs.get<Order>(Attr::order) != Order::weak;
    case OpCode::next_block:
      return op.attrs.get<Schedule>(Attr::schedule) == Schedule::dynamic_persistent;
    default: return op.has(kCollective);
  }
}

/// Passes `tile` through shared memory. Returns the last load, whose result has type `type`.
Op& exchange(Cursor& at, Value* tile, const Type& type, const Plan& plan) {
  const LinearMap offsets = exchange_offsets(
      tile->type.layout.value_or(Layout{}), type.layout.value_or(Layout{}), byte_width(type.dtype));
  const int bytes = std::min(tile_bytes(type), plan.scratch_bytes);
  Value* buffer = at.value(OpCode::shared_alloc, {}, Type::shared(type.dtype, type.shape, offsets),
                           {{Attr::bytes, bytes}});
  Values operands{buffer};
  for (int part = 0; part < tile_bytes(type) / bytes; ++part) {
    at.add(OpCode::shared_store, {buffer, tile}, {}, {{Attr::part, part}});
    operands = {buffer, at.value(OpCode::shared_load, operands, type, {{Attr::part, part}})};
  }
  return *operands.back()->op;
}

/// Makes a channel's stage hold the tile that is sent, which every thread of `sender` helps to
/// write.
void send_through_stage(Op& send, Op& receive, const Op& sender) {
  Value* channel = send.operands[0];
  const Type& from = send.operands[1]->type;
  const Type to = receive.result()->type;
  const Type buffer =
      Type::shared(to.dtype, to.shape,
                   exchange_offsets(from.layout.value_or(Layout{}), to.layout.value_or(Layout{}),
                                    byte_width(to.dtype)));
  Cursor at = Cursor::before(send);
  Op& stage = at.add(OpCode::producer_acquire, {channel}, {buffer});
  at.add(OpCode::shared_store, {stage.result(), send.operands[1]});
  at.add(OpCode::producer_commit, {channel});
  channel->op->attrs.set({Attr::bytes, stage_offsets(stage).back()});
  channel->op->attrs.set({Attr::thread_writes, ThreadWrites::st_shared});
  channel->op->attrs.set({Attr::arrivals, sender.attrs.get(Attr::threads)});
  send.erase();

  at = Cursor::before(receive);
  Op& load =
      at.add(OpCode::shared_load, {at.value(OpCode::consumer_wait, {channel}, buffer)}, {to});
  at.add(OpCode::consumer_release, {channel});
  swap_results(receive, 0, load, 0);
  receive.erase();
}

Type with_layout(DType dtype, std::int64_t size, const Layout& layout) {
  Type type = Type::tile(dtype, {size});
  type.layout = layout;
  return type;
}

/// Reduces within each warp first, then gives every warp all the partial results.
void reduce_across_warps(Op& reduce, const Plan& plan) {
  const Type& input = reduce.operands[0]->type;
  if (!input.layout) return;
  const std::uint32_t across =
      combined_bits(reduce) & reach(entries(input.layout->threads, Layout::kLaneBits));
  if (across == 0) return;
  const std::uint32_t within = combined_bits(reduce) & ~across;
  const LinearMap to_partial = dropping(input.size(), within);
  const std::int64_t size = input.size() >> std::popcount(within);
  const Layout partial = input.layout->through(to_partial);
  const std::uint32_t remaining = evaluate(to_partial, across);

  Cursor at = Cursor::before(reduce);
  if (within != 0) {
    ValueMap copies;
    Op& first = clone(reduce, at, copies);
    first.attrs = {{Attr::bits, within}};
    for (std::size_t i = 0; i < first.results.size(); ++i) {
      first.result(i)->type = with_layout(first.result(i)->type.dtype, size, partial);
      reduce.operands[i] = first.result(i);
    }
  }

  // Lanes that now hold copies can each take a partial result, which shuffles then combine.
  Layout gathered = partial;
  const LinearMap idle_lanes =
      inputs_within(entries(input.layout->threads, 0, Layout::kLaneBits), within);
  std::size_t used = 0;
  for (std::size_t i = Layout::kLaneBits; i < partial.threads.size(); ++i) {
    if ((partial.threads[i] & remaining) == 0) continue;
    const std::uint32_t bit = std::exchange(gathered.threads[i], 0);
    if (used < idle_lanes.size()) {
      gathered.threads[log2_of(idle_lanes[used++])] = bit;
    } else {
      gathered.registers.push_back(bit);
    }
  }
  for (Value*& operand : reduce.operands) {
    operand =
        exchange(at, operand, with_layout(operand->type.dtype, size, gathered), plan).result();
  }
  reduce.attrs = {{Attr::bits, remaining}};
}

}  // namespace

void lower_exchanges(Kernel& kernel, const Plan& plan) {
  const passes::Uses uses = passes::find_uses(*kernel.body);
  for (const Op* role : roles_of(kernel)) {
    if (role->attrs.get(Attr::threads) == 1) continue;
    for (Op* op : all_ops(role->region())) {
      if (op->code == OpCode::send && !is_single(op->operands.back())) {
        send_through_stage(
            *op, **std::ranges::find(uses.at(op->operands[0]), OpCode::receive, &Op::code), *role);
        continue;
      }
      if (op->code == OpCode::reduce) reduce_across_warps(*op, plan);
      if (op->results.size() != 1) continue;
      const Type type = op->result()->type;
      if (op->code == OpCode::convert_layout &&
          op->operands[0]->type.layout.value_or(Layout{}).threads !=
              type.layout.value_or(Layout{}).threads) {
        Cursor at = Cursor::before(*op);
        swap_results(*op, 0, exchange(at, op->operands[0], type, plan), 0);
        op->erase();
      } else if (gives_one_copy(*op) && uses.contains(op->result()) &&
                 (!type.layout || type.layout->copy_bits() != 0)) {
        Cursor at = Cursor::after(*op);
        Op& heir = at.add(OpCode::reshape, {}, {type});
        swap_results(*op, 0, heir, 0);
        Cursor before = Cursor::before(heir);
        heir.operands = {exchange(before, op->result(), type, plan).result()};
      }
    }
  }
}

}  // namespace tilewire::cuda
