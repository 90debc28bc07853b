#include <array>
#include <atomic>

#include "comm/gpu/foreign_memory.h"
#include "comm/gpu/gpu_allocator.h"
#include "comm/gpu/memory_handles.h"
#include "comm/world.h"
#include "support/format.h"
#include "support/warning.h"
#include "tilewire/error.h"

namespace tilewire::comm {
namespace {

using driver::HandleType;
using driver::VirtualMemory;

/// A handle takes at least 2 MiB, and a switch has room for few multicast objects.
constexpr std::size_t kSegmentBytes = 16 << 20;

/// The switches of a machine with eight GPUs have room for some 128 multicast objects, and NCCL
/// fails if it finds none left. So Tilewire's processes take a quarter between them.
constexpr int kMostMulticastObjects = 32;
constexpr int kGpusOnSwitch = 8;

/// Counts an object against a GPU's share while the result is held, or throws. Teams that are
/// smaller than the machine lie side by side, so each of their objects counts for several.
std::shared_ptr<void> take_multicast_permit(const driver::Gpu& gpu, int team_size) {
  static std::array<std::atomic<int>, driver::kMaxGpus> taken;
  std::atomic<int>& count = taken.at(gpu.ordinal);
  const int weight = (kGpusOnSwitch + team_size - 1) / team_size;
  std::shared_ptr<void> permit(nullptr, [&count, weight](void*) { count -= weight; });
  if (count.fetch_add(weight) + weight <= kMostMulticastObjects) return permit;
  throw Error(ErrorKind::comm, "the switch's other multicast objects are left to NCCL");
}

class VmmAllocator final : public GpuAllocator {
 public:
  VmmAllocator(driver::Gpu& gpu, HandleType shared_by, int multicast_gpus)
      : GpuAllocator(gpu),
        shared_by_(shared_by),
        multicast_(multicast_gpus > 0),
        granularity_(VirtualMemory::granularity(gpu, shared_by, multicast_gpus)) {}

  ExportedMemory allocate(std::size_t bytes) override {
    const std::size_t rounded = (bytes + granularity_ - 1) / granularity_ * granularity_;
    const VirtualMemory::Pointer memory = VirtualMemory::create(gpu(), rounded, shared_by_);
    ExportedMemory exported = export_memory(*memory, shared_by_);
    exported.memory = memory->map();
    latest_ = memory;
    return exported;
  }

  Copies map(const Team& team, const ExportedMemory& mine, const std::vector<std::string>& handles,
             std::size_t /*bytes*/) override {
    const std::vector<Descriptor> descriptors = exchange(team, mine.descriptor);
    Copies mappings(team.size);
    for (int rank = 0; rank < team.size; ++rank) {
      if (rank == team.rank()) continue;
      mappings[rank] = import_memory(gpu(), handles[rank], descriptors[rank])->map();
    }
    return mappings;
  }

  Copies map_remote_buffers(const Team& team, const std::string& call, Extent mine) override {
    return map_foreign_memory(team, call, gpu(), mine);
  }

  void complete(const Team& team, const std::string& call, Allocation& allocation) override {
    if (!multicast_ || team.size == 1) return;
    try {
      const std::shared_ptr<std::byte> everywhere = map_multicast(team, call, latest_.lock());
      allocation.holds.push_back(everywhere);
      allocation.symmetric.multicast_offset = distance(allocation.data, everywhere.get());
    } catch (const Error& error) {
      team.world->throw_if_failed(team.pe);  // Otherwise every member is here.
      if (team.rank() > 0) return;
      static Warning warning;
      warning.print(
          format("some arrays have no multicast address, so kernels loop over their copies: {}",
                 error.what()));
    }
  }

  [[nodiscard]] std::size_t segment_bytes() const override { return kSegmentBytes; }

  [[nodiscard]] std::string memory_domain() const override { return "every PE"; }

  [[nodiscard]] std::string transport() const override {
    return shared_by_ == HandleType::fabric ? "fabric handles" : "VMM handles";
  }

 private:
  [[nodiscard]] std::vector<Descriptor> exchange(const Team& team, const Descriptor& mine) const {
    if (shared_by_ == HandleType::fabric) return std::vector<Descriptor>(team.size);
    return team.rendezvous().exchange_descriptors(team.pe, team, mine);
  }

  /// The driver blocks a step until all have made the one before, so each ends in a collective,
  /// where a member's failure reaches the rest.
  [[nodiscard]] std::shared_ptr<std::byte> map_multicast(const Team& team, const std::string& call,
                                                         const VirtualMemory::Pointer& copy) const {
    VirtualMemory::Pointer object;
    ExportedMemory exported;
    std::shared_ptr<std::byte> mapping;
    const auto step = [&](const auto& work) {
      return team.run_collective(call, [&] {
        work();
        return exported.handle;
      });
    };
    std::shared_ptr<void> permit;
    const std::vector<std::string> handles = step([&] {
      permit = take_multicast_permit(gpu(), team.size);
      if (team.rank() > 0) return;
      object = VirtualMemory::create_multicast(gpu(), copy->bytes(), shared_by_, team.size);
      exported = export_memory(*object, shared_by_);
    });
    step([&] {
      const std::vector<Descriptor> descriptors = exchange(team, exported.descriptor);
      if (!object) object = import_memory(gpu(), handles.front(), descriptors.front());
      object->join(permit);
    });
    step([&] { object->bind(copy); });
    step([&] { mapping = object->map(granularity_); });
    return mapping;
  }

  HandleType shared_by_;
  bool multicast_;
  std::size_t granularity_;
  std::weak_ptr<VirtualMemory> latest_;
};

}  // namespace

std::unique_ptr<GpuAllocator> make_vmm_allocator(const Team& everyone, driver::Gpu& gpu,
                                                 HandleType shared_by, bool multicast) {
  // Only trying shows whether there is an IMEX channel, and a link between each pair of GPUs.
  const std::string call =
      shared_by == HandleType::fabric ? "a trial of fabric handles" : "a trial of VMM handles";
  std::unique_ptr<GpuAllocator> allocator;
  ExportedMemory trial;
  const std::vector<std::string> handles = everyone.run_collective(call, [&] {
    allocator = std::make_unique<VmmAllocator>(gpu, shared_by, multicast ? everyone.size : 0);
    trial = allocator->allocate(1);
    return trial.handle;
  });
  everyone.run_collective(call, [&] {
    allocator->map(everyone, trial, handles, 1);
    return "";
  });
  return allocator;
}

}  // namespace tilewire::comm
