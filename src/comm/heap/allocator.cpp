#include "comm/heap/allocator.h"

#include <cstdlib>

#include "support/format.h"
#include "tilewire/error.h"

namespace tilewire::comm {

Copies Allocator::map(const Team& /*team*/, const ExportedMemory& /*mine*/,
                      const std::vector<std::string>& /*handles*/, std::size_t /*bytes*/) {
  throw Error(ErrorKind::internal, "An allocator gave a handle that it cannot map");
}

Copies Allocator::map_remote_buffers(const Team& team, const std::string& call, Extent /*mine*/) {
  const int other = team.members()[team.rank() == 0 ? 1 : 0];
  throw Error(ErrorKind::comm,
              format("PE {}: {}: PE {} is another process, and cannot map this one's private "
                     "memory; allocate the array with world.empty",
                     team.pe, call, other));
}

ExportedMemory HostAllocator::allocate(std::size_t bytes) {
  void* memory = std::aligned_alloc(256, bytes);
  if (!memory) throw Error(ErrorKind::out_of_memory, format("cannot allocate {} bytes", bytes));
  return {{static_cast<std::byte*>(memory), [](std::byte* address) { std::free(address); }}};
}

}  // namespace tilewire::comm
