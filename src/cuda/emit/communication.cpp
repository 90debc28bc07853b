#include <algorithm>
#include <array>

#include "cuda/emit/emitter.h"

// Peers, flags, fences and the deadlines of loops.
namespace tilewire::cuda {
namespace {

using namespace ir;

/// The arguments that turn a rank in the operation's team into a PE.
std::string team_arguments(const Emitter& out, const Op& op) {
  return team_of(op) != nullptr ? format(", {0}->start, {0}->stride", out.at(team_of(op))) : "";
}

void multicast(Emitter& out, const Op& op) {
  const std::string site = out.site(op);
  out.include("multicast.cuh");
  out.define(op.result(), format("peer<{}>({}, {}, world.my_pe)", out.interface.n_pes, site,
                                 out.at(op.operands[0])));
  out.code.line("const Multicast<{0}, {1}> {2}_all({3}, {2}.peer_offsets, {4}{5});",
                members_of(op, out.kernel), out.fabric(), out.at(op.result()), site,
                out.interface.n_pes, team_arguments(out, op));
}

void multimem(Emitter& out, const Op& op) {
  if (!out.plan.target.chip().multimem) {
    throw Error(ErrorKind::unsupported,
                format("{} has no multicast addresses", out.plan.target.architecture()),
                op.location);
  }
  out.include("multicast.cuh");
  out.define(op.result(), out.at(op.operands[0]));
  out.code.line("const MulticastAddress {}_all{{{}}};", out.at(op.result()),
                out.at(op.operands[1]));
}

/// A member of `device::Compare`.
std::string comparison(const Op& op) {
  constexpr std::array kPrefixes{"", "s", "u"};
  return format("{}{}", kPrefixes.at(op.attrs.get(Attr::ordering)), choice(op, Attr::compare));
}

/// The threads that call a wait: the leader, and if it has any, the other lanes of its warp.
int waiting_lanes(const Emitter& out) { return std::min(out.role_threads(), kWarp); }

/// The leader signals, waits or tests, unless the flag is out of range.
void use_flag(Emitter& out, const Op& op) {
  const std::string site = out.site(op);
  const std::string value = out.at(op.operands.back());
  const std::string all = out.through_multicast(op.operands[0]);
  std::string call;
  if (op.code == OpCode::signal) {
    call = format("{}signal<{}{}>(flag.address, {})", all + out.link,
                  op.attrs.get<Combine>(Attr::combine) == Combine::add,
                  all.empty() ? ", " + out.scope() : "", value);
  } else {
    out.declare(op.result());
    call = format("{} = {}{}<Compare::{}, {}", out.at(op.result()), out.link, info(op.code).name,
                  comparison(op), out.scope());
    call += op.code == OpCode::wait ? format(", Group<{}>>({}, flag.address, {}, flag.number)",
                                             waiting_lanes(out), site, value)
                                    : format(">(flag.address, {})", value);
  }
  out.code.open("if (thread < {})", op.code == OpCode::wait ? waiting_lanes(out) : 1);
  out.code.line("if (const auto flag = flag_at({}, {})) {};", site,
                out.list({op.operands.begin(), op.operands.end() - 1}), call);
  out.code.close();
}

void give_up(Emitter& out, const Op& op) {
  out.define(op.result(), format("sync_threads_any({}, {}, thread == 0 && {}.is_over(world, {}))",
                                 out.barrier_id(), out.role_threads(), out.list(op.operands),
                                 op.attrs.flag(Attr::no_deadline) ? 0 : 1));
  out.code.line("if ({} && thread == 0) fail({}, FailureKind::loop_timeout);", out.at(op.result()),
                out.site(op));
}

}  // namespace

bool emit_communication(Emitter& out, const Op& op) {
  Code& code = out.code;
  const auto operand = [&](std::size_t i) { return out.at(op.operands[i]); };
  switch (op.code) {
    case OpCode::my_pe:
      if (team_of(op) == nullptr) out.alias(op.result(), "world.my_pe");
      if (team_of(op) != nullptr) out.define(op.result(), operand(0) + "->rank");
      break;
    case OpCode::epoch: out.define(op.result(), operand(0) + ".epoch"); break;
    case OpCode::peer:
      out.define(op.result(),
                 format("peer<{}>({}, {}, {}{})", members_of(op, out.kernel), out.site(op),
                        operand(0), operand(1), team_arguments(out, op)));
      break;
    case OpCode::multicast: multicast(out, op); break;
    case OpCode::multimem: multimem(out, op); break;
    case OpCode::signal:
    case OpCode::wait:
    case OpCode::test: use_flag(out, op); break;
    case OpCode::wait_any:
      out.define(op.result(),
                 format("thread < {6} ? {5}wait_any<Compare::{0}, {1}, Group<{6}>>({2}, {3}.data, "
                        "{3}.shape[0], {4}, {3}.strides[0]) : 0",
                        comparison(op), out.scope(), out.site(op), operand(0), operand(1), out.link,
                        waiting_lanes(out)));
      break;
    // The passes have put barriers around these two, and the wait for TMA stores before them.
    case OpCode::fence:
    case OpCode::quiet: code.line("if (thread == 0) fence<{}>();", out.scope()); break;
    // The passes order every write to a copy's source after the copy.
    case OpCode::flush: break;
    case OpCode::clock:
      out.alias(op.result(), out.fresh("watch"));
      code.line("LoopWatch {};", out.at(op.result()));
      break;
    case OpCode::observe:
      code.line("{}.observe({});", operand(0), out.at(op.operands[1], "0"));
      break;
    case OpCode::give_up: give_up(out, op); break;
    default: return false;
  }
  out.include("signal.cuh");
  return true;
}

}  // namespace tilewire::cuda
