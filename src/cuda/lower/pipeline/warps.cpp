#include <algorithm>

#include "cuda/analysis/effects.h"
#include "cuda/lower/passes.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

bool switches_maps(const Region& role) {
  return contains_if(role, [](const Op& op) {
    return op.code == OpCode::tma_load && !is_parameter(op.operands[0]);
  });
}

int threads_of(const Op& role, const Kernel& kernel, const Plan& plan) {
  if (role.attrs.get<Role>(Attr::role) == Role::consumer) return plan.threads;
  if (role.attrs.get<Role>(Attr::role) != Role::producer)
    return contains(role.region(), OpCode::tma_load) ? 1 : kWarp;
  if (copies_by_thread(role.region())) return plan.copying_threads();
  // It takes a warp to copy a tensor map out of shared memory.
  return kernel.hints.maps_in_shared && switches_maps(role.region()) ? kWarp : 1;
}

/// The roles beside the consumers share a warpgroup, which keeps only the registers that it needs.
void move_registers(const std::vector<Op*>& roles, const Plan& plan) {
  constexpr int kAtLaunch = 168;  // a thread, with three warpgroups
  const bool busy = std::any_of(roles.begin() + 1, roles.end(), [](const Op* role) {
    return role->attrs.get(Attr::threads) > 1 || switches_maps(role->region()) ||
           contains_if(role->region(), awaits_flag);
  });
  const int kept = busy && plan.roomy_producer ? 72 : busy ? 56 : 40;
  for (Op* role : roles)
    role->attrs.set({Attr::registers, role == roles[0] ? (3 * kAtLaunch - kept) / 2 : kept});
}

}  // namespace

void allocate_warps(Kernel& kernel, const Plan& plan) {
  std::vector<Op*> roles = roles_of(kernel);
  int first = 0;
  int barrier = 0;
  for (Op* role : roles) {
    const int threads = threads_of(*role, kernel, plan);
    // A role starts at a multiple of its size, so a thread's number in it is a mask away.
    const int size = std::max(threads, kWarp);
    first = (first + size - 1) / size * size;
    role->attrs.set({Attr::threads, threads});
    role->attrs.set({Attr::first_thread, first});
    role->attrs.set({Attr::barrier_id, ++barrier});
    first += size;
  }
  // ptxas can fail on a call in a kernel whose registers move.
  const bool makes_calls = plan.target.network == Network::called && uses_network(*kernel.body);
  // Registers can move only in a CTA that has its SM to itself.
  if (plan.target.chip().setmaxnreg && !plan.shares_sm(kernel.hints, first) && roles.size() > 1 &&
      plan.threads == 2 * kWarpgroup && first <= 3 * kWarpgroup && !makes_calls) {
    move_registers(roles, plan);
  }
}

}  // namespace tilewire::cuda
