#include "comm/gpu/gpu_allocator.h"

#include "comm/world.h"
#include "support/format.h"

namespace tilewire::comm {
namespace {

void require_access(const driver::Gpu& gpu, Extent buffer) {
  const driver::ContextScope scope(gpu);
  int rights = 0;
  driver::cuda().pointer_attribute.attempt(&rights, driver::PointerAttribute::access, buffer.start);
  if (rights == driver::kReadAndWrite) return;
  throw Error(ErrorKind::comm,
              format("cuda:{} has no access to the buffer, as when it is from a memory pool or "
                     "torch's expandable segments; allocate the array with world.empty",
                     gpu.ordinal));
}

}  // namespace

ExportedMemory GpuAllocator::allocate(std::size_t bytes) {
  return {{static_cast<std::byte*>(gpu_.allocate(bytes)),
           [&gpu = gpu_](std::byte* address) { gpu.free(address); }}};
}

void GpuAllocator::admit_local_buffer(const Team& team, const std::string& call, Extent mine) {
  team.run_collective(call, [&] {
    for (int rank = 0; rank < team.size; ++rank) {
      const int theirs = team.world->device(team.members()[rank]).gpu;
      if (theirs != gpu_.ordinal) require_access(driver::Gpu::get(theirs), mine);
    }
    return "";
  });
}

}  // namespace tilewire::comm
