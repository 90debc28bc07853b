#include "runtime/cpu_world.h"

#include <cstdlib>
#include <cstring>

#include "comm/processes/shared_memory_allocator.h"

namespace tilewire::runtime {

void CpuWorld::read(int pe, const ArrayView& from, std::byte* to) {
  if (!closed()) throw_if_failed(pe);
  for_each_run(from, [&](const std::byte* run, std::size_t bytes) {
    std::memcpy(to, run, bytes);
    to += bytes;
  });
}

void CpuWorld::write(int pe, const ArrayView& to, const std::byte* from) {
  if (!closed()) throw_if_failed(pe);
  for_each_run(to, [&](std::byte* run, std::size_t bytes) {
    std::memmove(run, from, bytes);
    from += bytes;
  });
}

void CpuWorld::zero(int /*pe*/, std::byte* address, std::size_t bytes) {
  std::memset(address, 0, bytes);
}

std::unique_ptr<comm::Allocator> CpuWorld::attach(const comm::Team& /*everyone*/) {
  if (auto* processes = dynamic_cast<comm::ProcessRendezvous*>(&rendezvous())) {
    return std::make_unique<comm::SharedMemoryAllocator>(*processes);
  }
  return std::make_unique<comm::HostAllocator>();
}

}  // namespace tilewire::runtime
