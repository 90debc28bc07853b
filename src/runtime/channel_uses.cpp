#include "runtime/channel_uses.h"

#include <algorithm>
#include <unordered_map>

#include "passes/flow.h"
#include "passes/origins.h"
#include "runtime/launch_values.h"

namespace tilewire::runtime {
namespace {

using comm::PeSet;
using ir::Op;
using ir::OpCode;

/// A collective, or an access that signals or waits.
struct Site {
  const Op* op;
  bool signals;
  bool waits;
  std::vector<std::size_t> parameters;  // that its flags may belong to
  bool is_remote = false;
};

bool is_in_polling_loop(const Op& op) {
  const Op* loop = passes::loop_around(op);
  return loop != nullptr && (passes::polls_memory(*loop) || is_in_polling_loop(*loop));
}

std::vector<Site> find_sites(const ir::Kernel& kernel) {
  const passes::Origins origins(kernel);
  std::vector<Site> sites;
  ir::walk(*kernel.body, [&](const Op& op) {
    if (op.has(ir::kCollective)) return sites.push_back({&op, true, op.has(ir::kWaits)});
    if (!op.has(ir::kReads) && !op.has(ir::kWrites)) return;
    const bool is_weak = op.attrs.get<ir::Order>(ir::Attr::order) == ir::Order::weak;
    if ((is_weak && !op.has(ir::kNeedsWorld)) || is_float(op.operands[0]->type.dtype)) return;
    const bool waits = op.has(ir::kWaits) || (op.has(ir::kReads) && is_in_polling_loop(op));
    if (!waits && !op.has(ir::kWrites)) return;
    const auto& [parameters, is_remote] = origins.of(op.operands[0]);
    sites.push_back(
        {&op, op.has(ir::kWrites), waits, {parameters.begin(), parameters.end()}, is_remote});
  });
  return sites;
}

const std::vector<Site>& sites_of(const Variant& variant) {
  // A PE's launches all come from one thread, which ends with its world.
  thread_local std::unordered_map<std::uint32_t, std::vector<Site>> known;
  const auto [entry, is_new] = known.try_emplace(variant.id);
  if (is_new) entry->second = find_sites(variant.kernel);
  return entry->second;
}

PeSet set_of(const comm::Members& members) {
  PeSet pes = 0;
  for (int rank = 0; rank < members.size; ++rank) pes |= comm::only(members[rank]);
  return pes;
}

comm::Members members_of(const ir::Team& team) { return {team.start, team.stride, team.size}; }

/// Whose copy `view` may be, given that it may be a peer's.
PeSet owners_of(const ir::Value* view, const LaunchValues& values) {
  const Op* op = view->op;
  if (op == nullptr || !op->has(ir::kPure)) return ~PeSet{0};
  if (op->code != OpCode::peer && op->code != OpCode::multicast) {
    return owners_of(op->operands[0], values);
  }
  const comm::Members team = members_of(values.team_of(*op));
  const auto rank = op->code == OpCode::peer ? values.integer(op->operands[1]) : std::nullopt;
  return rank && *rank >= 0 && *rank < team.size ? comm::only(team[static_cast<int>(*rank)])
                                                 : set_of(team);
}

/// The value up to which `op` waits for a flag to count, if the host can tell.
std::optional<std::int64_t> awaited_count(const Op& op, const LaunchValues& values) {
  const bool counts =
      op.code == OpCode::wait && op.attrs.get<ir::Compare>(ir::Attr::compare) == ir::Compare::ge;
  return counts ? values.integer(op.operands.back()) : std::nullopt;
}

}  // namespace

void find_channel_uses(const Variant& variant, const comm::Pe& pe, Arguments& arguments,
                       std::pmr::vector<comm::ChannelUse>& uses) {
  const LaunchValues values(variant.kernel, arguments.values(), pe.world->whole_team(pe.index),
                            pe.index);
  for (const Site& site : sites_of(variant)) {
    const std::optional<std::int64_t> count = awaited_count(*site.op, values);
    // Flags start at zero, so such a wait passes, as the first for a credit does.
    if (count == 0 || values.skips(*site.op)) continue;
    const auto add = [&](std::int64_t channel, const comm::Members& members, PeSet targets) {
      if (members.size == 1) return;
      const auto found = std::ranges::find(uses, channel, &comm::ChannelUse::channel);
      comm::ChannelUse& use = found != uses.end() ? *found : uses.emplace_back();
      use.channel = channel;
      use.members = set_of(members);
      if (site.signals) use.targets |= targets & use.members;
      use.waits = use.waits || site.waits;
      use.count = std::max(use.count, count.value_or(0));
    };
    if (site.op->has(ir::kCollective)) {
      const ir::Team& team = values.team_of(*site.op);
      add(-team.id, members_of(team), ~PeSet{0});  // the ids of allocations are positive
      continue;
    }
    const PeSet targets =
        site.is_remote ? owners_of(site.op->operands[0], values) : comm::only(pe.index);
    for (const std::size_t parameter : site.parameters) {
      for (const ir::ArrayArgument& array : arguments.arrays_of(parameter)) {
        const comm::Allocation* flags = pe.heap().find({static_cast<std::byte*>(array.data), 1});
        if (flags != nullptr) add(flags->id, flags->members, targets);
      }
    }
  }
}

}  // namespace tilewire::runtime
