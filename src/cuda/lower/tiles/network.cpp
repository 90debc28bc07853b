#include "cuda/analysis/effects.h"
#include "cuda/lower/passes.h"
#include "passes/origins.h"
#include "support/format.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

constexpr int kNarrowestAtomic = 4;

bool is_atomic(const Op& op) { return op.code == OpCode::atomic || op.code == OpCode::atomic_cas; }

bool is_narrow(const Op& access) {
  return byte_width(access.operands[0]->type.dtype) < kNarrowestAtomic;
}

void check_remote(const Op& access) {
  const auto refuse = [&](const std::string& what) {
    throw Error(ErrorKind::unsupported, "this world's PEs talk through NVSHMEM, which " + what,
                access.location);
  };
  if (awaits_flag(access) || access.code == OpCode::test)
    refuse("cannot wait on a peer's flag: signal the PE that waits, on its own copy");
  if (is_atomic(access) && is_narrow(access)) {
    refuse(
        format("has no atomics on {} across a network: use a dtype of 32 or 64 bits, or put the "
               "tile and let its owner add it",
               name(access.operands[0]->type.dtype)));
  }
}

/// Whether an access to this PE's own memory may race with a peer's atomic, or acquire its writes.
bool meets_peers(const Op& access) {
  if (access.has(kNeedsWorld)) return true;
  if (access.attrs.get<Scope>(Attr::scope) < Scope::device) return false;
  return access.has(kWrites) ? !is_narrow(access) : acquires(access);
}

}  // namespace

void route_over_network(Kernel& kernel) {
  const passes::Origins origins(kernel);
  walk(*kernel.body, [&](Op& op) {
    if (!touches_array(op) || multicast_of(op.operands[0]) != nullptr) return;
    const bool remote = origins.of(op.operands[0]).remote;
    if (remote) check_remote(op);
    if (remote || meets_peers(op)) op.attrs.set({Attr::network, true});
  });
}

}  // namespace tilewire::cuda
