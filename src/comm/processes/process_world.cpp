#include "comm/processes/process_world.h"

#include "comm/host_world.h"
#include "comm/processes/shared_memory.h"
#include "support/format.h"
#include "support/packing.h"

namespace tilewire::comm {
namespace {

/// A process may have some 65,000 mappings, and MPI searches a list of those that are exposed.
constexpr std::size_t kSegmentBytes = 4 << 20;

/// Neighbours map each other's copies. A PE elsewhere is told a copy's address.
class ProcessWorld final : public HostWorld {
 public:
  using HostWorld::HostWorld;

  [[nodiscard]] std::string memory_domain(int /*pe*/) const override {
    return format("the machine of PE {}", processes().job().neighbours.front());
  }

  [[nodiscard]] std::string transport(int /*pe*/) const override {
    return processes().describe_transport();
  }

 private:
  [[nodiscard]] ProcessRendezvous& processes() const {
    return static_cast<ProcessRendezvous&>(rendezvous());
  }

  [[nodiscard]] std::size_t segment_bytes(int /*pe*/) const override { return kSegmentBytes; }

  Offer allocate_memory(int /*pe*/, std::size_t bytes) override {
    Descriptor descriptor = make_shared_memory(bytes);
    std::shared_ptr<std::byte> memory = map_shared_memory(descriptor, bytes);
    if (NetworkMemory* distant = processes().network_memory()) {
      memory = distant->expose(memory, bytes);
    }
    return {memory, pack(memory.get()), std::move(descriptor)};
  }

  std::vector<std::shared_ptr<std::byte>> map_memory(const Team& team, const Offer& mine,
                                                     const std::vector<std::string>& handles,
                                                     std::size_t bytes) override {
    const std::vector<Descriptor> descriptors =
        rendezvous().exchange_descriptors(team.pe, team, mine.descriptor);
    std::vector<std::shared_ptr<std::byte>> copies(team.size);
    for (int rank = 0; rank < team.size; ++rank) {
      if (rank == team.rank()) continue;
      if (rendezvous().is_neighbour(team.members()[rank])) {
        copies[rank] = map_shared_memory(descriptors[rank], bytes);
      } else {
        const auto address = Unpacker(handles[rank]).value<std::uintptr_t>();
        copies[rank] = {std::shared_ptr<void>(), NetworkMemory::tag_address(address)};
      }
    }
    return copies;
  }
};

}  // namespace

std::shared_ptr<World> make_process_world(std::unique_ptr<ProcessRendezvous> rendezvous) {
  return std::make_shared<ProcessWorld>(std::move(rendezvous));
}

}  // namespace tilewire::comm
