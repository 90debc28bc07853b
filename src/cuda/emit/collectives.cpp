#include "cuda/analysis/collectives.h"

#include "cuda/emit/access.h"
#include "cuda/emit/emitter.h"
#include "tilewire/device/abi.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

void tile_collective(Emitter& out, const Op& op) {
  std::vector<std::string> options;
  if (op.code == OpCode::all_reduce || op.code == OpCode::reduce_scatter)
    options.push_back(reduction(op));
  const bool rooted = op.code == OpCode::pe_broadcast;
  std::string_view method = rooted ? "broadcast" : info(op.code).name;
  if (const int groups = member_groups(op, out.plan.thread_bits()); groups > 1) {
    method = "collect_in_groups";
    options = {op.code == OpCode::all_to_all ? "true" : "false", std::to_string(groups)};
  }
  for (const std::int64_t extent : row_shape(op)) options.push_back(std::to_string(extent));
  const std::string operand = out.registers(op.operands[0]);
  const std::string result = out.declare(op.result());
  const int members = members_of(op, out.kernel);
  const bool gives_rows = op.code == OpCode::all_gather || op.code == OpCode::all_to_all;
  if (gives_rows && rows_for(members) != members)
    out.code.line("{} {} = {{}};", out.each_register(op.result()), out.at(op.result()));
  out.code.line("collectives.{}<{}>({}, {}, {}, {}{});", method, join(options), out.site(op),
                out.team(op), result, operand, rooted ? ", " + out.at(op.operands[1]) : "");
}

void claim_slot(Emitter& out, const Op& op) {
  if (members_of(op, out.kernel) > device::kMostMembers) {
    throw Error(ErrorKind::unsupported,
                format("on a GPU, a collective can have at most {} members, and this has {}",
                       int{device::kMostMembers}, members_of(op, out.kernel)),
                op.location);
  }
  out.code.line("collectives.claim({}, {}, blocks.linear, blocks.count(), blocks.shape_hash());",
                out.site(op), out.team(op));
}

}  // namespace

bool emit_collective(Emitter& out, const Op& op) {
  const auto call = [&](std::string_view method) {
    out.code.line("collectives.{}({}, {});", method, out.site(op), out.team(op));
  };
  switch (op.code) {
    case OpCode::claim_slot: claim_slot(out, op); break;
    case OpCode::release_slot: call("release"); break;
    case OpCode::arrive:
    case OpCode::await_arrivals: call(info(op.code).name); break;
    default:
      if (!op.has(kCollective)) return false;
      tile_collective(out, op);
  }
  return true;
}

}  // namespace tilewire::cuda
