#include "cuda/plan_search.h"

#include <algorithm>
#include <optional>
#include <set>

#include "cuda/analysis/effects.h"
#include "cuda/launch/interface.h"
#include "ir/text.h"
#include "support/format.h"

namespace tilewire::cuda {
namespace {

constexpr int kHarmlessSpill = 32;  // bytes, which cost less than a software pipeline gains

/// What ptxas had to give up: whether it serialised the products, then the bytes that it spilled.
std::pair<bool, int> losses(const Program& program) {
  const std::string& log = program.binary.log;
  // C7510 comes from a call, such as a print's, which every plan has.
  const bool serialised =
      log.find("serialized") != std::string::npos && log.find("(C7510") == std::string::npos;
  return {serialised, program.spilled_bytes};
}

/// A kernel that only streams through memory is as fast as the loads that it has in flight, and
/// ptxas spends registers on it that would make room for more CTAs.
Program with_more_resident(const Program& program, const Lowered& lowered, const Plan& plan,
                           const Build& build) {
  constexpr int kRegisters = 80;
  constexpr int kResidentThreads = 768;  // that an SM has so many registers for
  constexpr int kHopeless = 128;
  const bool streams = lowered.schedule == ir::Schedule::direct &&
                       std::ranges::none_of(all_ops(*lowered.kernel.body),
                                            [](const ir::Op* op) { return is_product(*op); });
  if (!streams || lowered.kernel.hints.occupancy != 0 || kResidentThreads % plan.threads != 0 ||
      program.registers <= kRegisters || program.registers > kHopeless) {
    return program;
  }
  Lowered bounded{ir::clone(lowered.kernel), lowered.schedule, lowered.shared_bytes,
                  lowered.remarks};
  bounded.kernel.hints.occupancy = kResidentThreads / plan.threads;
  const Program next = build.run(bounded, plan);
  return next.spilled_bytes == 0 ? next : program;
}

std::optional<Program> build_if_consumers_fit(const Lowered& lowered, const Plan& plan,
                                              const Build& build) {
  Lowered alone{ir::clone(lowered.kernel), lowered.schedule, lowered.shared_bytes, lowered.remarks};
  for (ir::Op* role : roles_of(alone.kernel)) {
    if (role->attrs.get<ir::Role>(ir::Attr::role) == ir::Role::consumer) continue;
    while (role->region().ops.size() > 1) (*std::prev(role->region().ops.end(), 2))->erase();
  }
  const HeadStart trial = build.start(alone, plan);
  const HeadStart whole = trial ? build.start(lowered, plan) : nullptr;
  if (!fits_registers(build.run(alone, plan))) return std::nullopt;
  return build.run(lowered, plan);
}

/// ptxas counts the spills of all roles together. Those of the warps that only issue transfers cost
/// little, and no leaner plan for the tiles would mend them. So those warps get the registers that
/// the consumers, compiled alone, can spare.
std::optional<Program> build_beside_transfers(const ir::Kernel& kernel, const Lowered& first,
                                              const Plan& plan, const Build& build,
                                              const PassObserver& observe) {
  if (!plan.transfer_roles || roles_of(first.kernel)[0]->attrs.get(ir::Attr::registers) == 0)
    return std::nullopt;
  Plan roomy = plan;
  roomy.roomy_producer = true;
  if (auto program = build_if_consumers_fit(lower(kernel, roomy, observe), roomy, build))
    return program;
  return build_if_consumers_fit(first, plan, build);
}

Program noting_spills(Program program, const ir::Kernel& kernel) {
  if (program.spilled_bytes > 0) {
    program.consumers_spill = true;
    program.remarks.push_back(
        {kernel.location, format("{} bytes a thread spill from registers; smaller tiles would fit",
                                 program.spilled_bytes)});
  }
  return program;
}

/// Whether `leaner` may lose less than `best`, which was made by `plan` or a plan like it.
bool may_improve(const Plan& leaner, const Plan& plan, const Program& best) {
  if (leaner.skew != plan.skew && fits_registers(best)) return false;
  return leaner.defer_waits ? losses(best) != std::pair{false, 0} : losses(best).first;
}

/// Absent if it does not fit shared memory, or is among those `tried`.
std::optional<Lowered> lower_if_new(const ir::Kernel& kernel, const Plan& plan,
                                    std::set<std::string>& tried, const PassObserver& observe) {
  Lowered lowered = lower(kernel, plan, observe);
  if (lowered.shared_bytes > plan.target.chip().shared_bytes ||
      !tried.insert(ir::to_text(lowered.kernel)).second) {
    return std::nullopt;
  }
  return lowered;
}

/// Lets spare cores compile the leaner plans side by side. That does not change which is taken.
std::vector<HeadStart> start_leaner_plans(const ir::Kernel& kernel, const Plan& plan,
                                          const Program& best, const Build& build) {
  std::vector<HeadStart> started;
  std::set<std::string> tried{best.lowered_ir};
  for (const Plan& leaner : leaner_plans(kernel, plan)) {
    if (!may_improve(leaner, plan, best)) continue;
    const std::optional<Lowered> lowered = lower_if_new(kernel, leaner, tried, {});
    if (lowered && !started.emplace_back(build.start(*lowered, leaner))) break;
  }
  return started;
}

/// Only ptxas knows whether the registers suffice, so leaner plans are tried until it is content.
Program build_best(const ir::Kernel& kernel, const Lowered& first, const Plan& plan,
                   const Build& build, const PassObserver& observe) {
  // Each attempt at a kernel this long takes many seconds.
  constexpr std::size_t kLongestPtx = 1 << 20;
  if (auto program = build_beside_transfers(kernel, first, plan, build, observe)) return *program;
  Program best = build.run(first, plan);
  if (best.binary.ptx.size() > kLongestPtx ||
      (best.interface->calls_nvshmem && plan.target.network == Network::called))
    return noting_spills(std::move(best), kernel);
  if (losses(best) == std::pair{false, 0}) return with_more_resident(best, first, plan, build);
  const std::vector<HeadStart> started = start_leaner_plans(kernel, plan, best, build);
  std::set<std::string> tried{best.lowered_ir};
  for (const Plan& leaner : leaner_plans(kernel, plan)) {
    if (!may_improve(leaner, plan, best)) continue;
    const std::optional<Lowered> lowered = lower_if_new(kernel, leaner, tried, observe);
    if (!lowered) continue;
    Program next = build.run(*lowered, leaner);
    if (losses(next) >= losses(best)) continue;
    best = std::move(next);
    if (!leaner.remark.empty()) best.remarks.push_back({kernel.location, leaner.remark});
  }
  return noting_spills(std::move(best), kernel);
}

}  // namespace

bool fits_registers(const Program& program) {
  return losses(program) <= std::pair{false, kHarmlessSpill};
}

Program search_plans(const ir::Kernel& kernel, const Target& target, const PassObserver& observe,
                     const Build& build) {
  int needed = 0;
  for (const Plan& plan : plans_for(kernel, target)) {
    const Lowered lowered = lower(kernel, plan, observe);
    needed = lowered.shared_bytes;
    if (needed > target.chip().shared_bytes) continue;
    Program program = build_best(kernel, lowered, plan, build, observe);
    if (!plan.remark.empty()) program.remarks.push_back({kernel.location, plan.remark});
    return program;
  }
  throw Error(ErrorKind::unsupported,
              format("the kernel needs {} bytes of shared memory, and {} has {}: use smaller tiles",
                     needed, target.architecture(), target.chip().shared_bytes),
              kernel.location);
}

}  // namespace tilewire::cuda
