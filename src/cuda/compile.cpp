#include "cuda/invocation.h"

namespace tilewire::cuda {

Program compile(const ir::Kernel&, const Target&, const Assembler&) {
  throw Error(ErrorKind::unsupported, "the CUDA back end is not built yet");
}
std::size_t collective_scratch_bytes(int n_pes) {
  return std::size_t{device::kCollectiveSlots} *
         (device::kSlotHeaderBytes + 2 * n_pes * device::kInboxLines * sizeof(device::u64));
}
void invoke(const Program&, std::span<const ir::Argument>, const ir::Grid&, const LaunchResources&,
            const Submit&) {}
Error explain(const Program&, const device::Failure&, int, double) { return {ErrorKind::comm, ""}; }

}  // namespace tilewire::cuda
