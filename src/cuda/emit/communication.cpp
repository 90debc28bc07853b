#include "cuda/emit/emitter.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

/// The arguments of `signal` and `wait`: the site, the flags, the value and the coordinates.
std::string flag_arguments(Emitter& out, const Op& op) {
  Values operands{op.operands.front(), op.operands.back()};
  operands.insert(operands.end(), op.operands.begin() + 1, op.operands.end() - 1);
  return out.site(op) + ", " + out.list(operands);
}

void all_reduce(Emitter& out, const Op& op) {
  const Layout layout = out.layout(op.result());
  const auto combine = op.attrs.get<Combine>(Attr::combine);
  const std::string input = out.registers(op.operands[0]);
  const std::string result = out.declare(op.result());
  const bool bitwise =
      combine == Combine::bit_and || combine == Combine::bit_or || combine == Combine::bit_xor;
  out.code.line("collectives.all_reduce<{}, {}>({}, {:#x}U, thread, {}, {}, {},",
                op.result()->type.size(), layout.register_count(), out.site(op),
                collective_signature(op), Emitter::owns(layout), result, input);
  out.code.line(
      "    [&](u32 r) -> u32 {{ return {}; }}, [](auto x, auto y) {{ return op::{}{}(x, y); }});",
      Emitter::element(layout), bitwise ? "bit_" : "", choice(op, Attr::combine));
}

}  // namespace

bool emit_communication(Emitter& out, const Op& op) {
  Code& code = out.code;
  switch (op.code) {
    case OpCode::my_pe: out.alias(op.result(), "world.my_pe"); break;
    case OpCode::epoch: out.define(op.result(), out.list(op.operands) + ".epoch"); break;
    case OpCode::peer:
      out.define(op.result(), format("peer<{}>({}, {})", out.interface.n_pes, out.site(op),
                                     out.list(op.operands)));
      break;
    case OpCode::signal:
      code.line("if (thread == 0) signal<{}, {}>({});",
                op.attrs.get<Combine>(Attr::combine) == Combine::add, out.scope(),
                flag_arguments(out, op));
      break;
    case OpCode::wait:
      out.define(op.result(),
                 format("thread == 0 ? wait<Compare::{}, {}>({}) : 0", choice(op, Attr::compare),
                        out.scope(), flag_arguments(out, op)));
      break;
    case OpCode::all_reduce: all_reduce(out, op); break;
    case OpCode::claim_slot:
      out.define(op.result(), format("thread == 0 ? collectives.claim({}) : 0", out.site(op)));
      break;
    case OpCode::start_rounds: code.line("collectives.round = {};", out.list(op.operands)); break;
    case OpCode::release_slot: code.line("collectives.release(thread);"); break;
    case OpCode::clock:
      out.alias(op.result(), out.fresh("watch"));
      code.line("Watch {};", out.at(op.result()));
      break;
    case OpCode::give_up:
      out.define(
          op.result(),
          format("sync_threads_any({}, {}, thread == 0 && {}.is_over(world, {}))", out.barrier_id(),
                 out.role_threads(), out.list(op.operands), !op.attrs.flag(Attr::unchecked)));
      code.line("if ({} && thread == 0) fail({}, FailureKind::loop_timeout, -1);",
                out.at(op.result()), out.site(op));
      break;
    default: return false;
  }
  out.include("signal.cuh");
  return true;
}

}  // namespace tilewire::cuda
