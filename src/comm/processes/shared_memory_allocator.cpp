#include "comm/processes/shared_memory_allocator.h"

#include "comm/processes/shared_memory.h"
#include "support/format.h"
#include "support/packing.h"

namespace tilewire::comm {

ExportedMemory SharedMemoryAllocator::allocate(std::size_t bytes) {
  Descriptor descriptor = make_shared_memory(bytes);
  std::shared_ptr<std::byte> memory = map_shared_memory(descriptor, bytes);
  if (NetworkMemory* network = processes_.network_memory()) memory = network->expose(memory, bytes);
  return {memory, pack(memory.get()), std::move(descriptor)};
}

Copies SharedMemoryAllocator::map(const Team& team, const ExportedMemory& mine,
                                  const std::vector<std::string>& handles, std::size_t bytes) {
  const std::vector<Descriptor> descriptors =
      processes_.exchange_descriptors(team.pe, team, mine.descriptor);
  Copies copies(team.size);
  for (int rank = 0; rank < team.size; ++rank) {
    if (rank == team.rank()) continue;
    if (processes_.is_neighbour(team.members()[rank])) {
      copies[rank] = map_shared_memory(descriptors[rank], bytes);
    } else {
      const auto address = Unpacker(handles[rank]).value<std::uintptr_t>();
      copies[rank] = {std::shared_ptr<void>(), NetworkMemory::tag_address(address)};
    }
  }
  return copies;
}

/// A process may have some 65,000 mappings, and MPI searches a list of those that are exposed.
std::size_t SharedMemoryAllocator::segment_bytes() const { return 4 << 20; }

std::string SharedMemoryAllocator::memory_domain() const {
  return format("the machine of PE {}", processes_.job().neighbours.front());
}

}  // namespace tilewire::comm
