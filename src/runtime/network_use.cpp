#include "runtime/network_use.h"

#include <algorithm>

#include "comm/world.h"
#include "driver/nvshmem.h"
#include "passes/origins.h"

namespace tilewire::runtime {
namespace {

/// It asks NVSHMEM, as a linked kernel would, since the program's own NVSHMEM calls can reach
/// memory that no world has registered.
bool is_in_heap(void* address, Device device) {
  if (device.is_gpu() && driver::is_nvshmem_running())
    return driver::nvshmem().address_on(address, driver::nvshmem().my_pe()) != nullptr;
  // `inspect`, in a world that stands for one on GPUs.
  const comm::Pe pe = comm::current_pe();
  return pe.world &&
         pe.world->find_symmetric(pe.index, {static_cast<std::byte*>(address), 1}) != nullptr;
}

}  // namespace

NetworkUse::NetworkUse(const ir::Kernel& kernel) {
  using namespace ir;
  const passes::Origins origins(kernel);
  walk(*kernel.body, [&](const Op& op) {
    communicates_ = communicates_ || op.has(kCollective);
    if (op.operands.empty() || !op.operands[0]->type.is_array()) return;
    communicates_ = communicates_ || (op.has(kNeedsWorld) && op.code != OpCode::epoch);
    if (op.attrs.get<Scope>(Attr::scope) < Scope::device) return;
    const std::set<std::size_t>& parameters = origins.of(op.operands[0]).parameters;
    ordered_.insert(parameters.begin(), parameters.end());
  });
}

bool NetworkUse::is_needed(Arguments& arguments) const {
  const auto is_symmetric = [&](const ir::ArrayArgument& array) {
    return is_in_heap(array.data, arguments.device().value_or(Device{}));
  };
  return communicates_ || std::ranges::any_of(ordered_, [&](std::size_t parameter) {
           // `inspect` binds no implicit parameter, and those are symmetric.
           return parameter >= arguments.values().size() ||
                  std::ranges::any_of(arguments.arrays_of(parameter), is_symmetric);
         });
}

std::optional<cuda::Target> NetworkUse::narrow(std::optional<cuda::Target> target,
                                               Arguments& arguments) const {
  if (target && target->spans_network() && !is_needed(arguments))
    target->network = cuda::Network::none;
  return target;
}

}  // namespace tilewire::runtime
