#include "comm/gpu/nvshmem_world.h"

#include <cstdio>

#include "comm/gpu/nvshmem_staging.h"
#include "comm/gpu/nvshmem_transport.h"
#include "driver/nvshmem.h"
#include "support/format.h"

namespace tilewire::comm {
namespace {

using driver::nvshmem;

constexpr int kWorldTeam = 0;
constexpr int kSharedTeam = 1;
constexpr int kMostTeams = 1024;

/// Knows of no PE but its own.
class LoneRendezvous final : public sync::Rendezvous {
 public:
  explicit LoneRendezvous(double timeout_seconds)
      : Rendezvous(nvshmem().n_pes(), timeout_seconds), pe_(nvshmem().my_pe()) {}

  [[nodiscard]] bool is_local(int pe) const override { return pe == pe_; }
  [[nodiscard]] bool is_neighbour(int pe) const override { return pe == pe_; }

  std::vector<std::string> all_gather(int /*pe*/, const ir::Team& /*team*/,
                                      std::string_view /*what*/, std::string /*bytes*/,
                                      const sync::InterruptPoll& /*poll*/) override {
    refuse();
  }
  std::vector<Descriptor> exchange_descriptors(int /*pe*/, const ir::Team& /*team*/,
                                               const Descriptor& /*mine*/) override {
    refuse();
  }
  void sleep(int /*pe*/, const sync::WaitCondition& /*condition*/,
             const sync::InterruptPoll& /*poll*/) override {
    refuse();
  }
  void wake(int /*pe*/) override {}
  void finish(int /*pe*/) noexcept override {}

 private:
  [[noreturn]] static void refuse() {
    throw Error(ErrorKind::internal, "The hosts of NVSHMEM's PEs meet only through NVSHMEM");
  }

  /// The program waits for its kernels by other means, and would go on with what they left.
  void announce(const sync::Failure& failure) noexcept override {
    try {
      std::rethrow_exception(failure.error);
    } catch (const std::exception& error) {
      std::fprintf(stderr, "Tilewire: a kernel has failed, and its results are void: %s\n",
                   error.what());
    }
  }

  int pe_;
};

/// NVSHMEM also maps a peer over PCIe, where atomics would silently lose updates.
void require_atomics(const driver::Gpu& gpu, const std::byte* address,
                     const std::vector<std::int64_t>& offsets) {
  const driver::ContextScope scope(gpu);
  for (std::size_t pe = 0; pe < offsets.size(); ++pe) {
    int owner = gpu.ordinal;
    driver::cuda().pointer_attribute.attempt(&owner, driver::PointerAttribute::device_ordinal,
                                             address + offsets[pe]);
    if (owner == gpu.ordinal || are_linked(gpu.ordinal, owner)) continue;
    throw Error(ErrorKind::comm,
                format("cuda:{} cannot run atomics on the memory of PE {}; use NVLink, or set "
                       "TILEWIRE_UNMAPPED_PEERS=1 to go through NVSHMEM's transports",
                       gpu.ordinal, pe));
  }
}

}  // namespace

std::shared_ptr<NvshmemWorld> NvshmemWorld::join(driver::Gpu& gpu, ScratchBytes scratch_bytes,
                                                 double timeout_seconds, bool maps_peers) {
  if (nvshmem().n_pes() > sync::kMaxPes) {
    throw Error(ErrorKind::unsupported, format("A world has at most {} PEs, but NVSHMEM has {}",
                                               sync::kMaxPes, nvshmem().n_pes()));
  }
  const std::shared_ptr<NvshmemWorld> world(
      new NvshmemWorld(gpu, scratch_bytes, timeout_seconds, maps_peers));
  world->admit(world->my_pe_);
  return world;
}

NvshmemWorld::NvshmemWorld(driver::Gpu& gpu, ScratchBytes scratch_bytes, double timeout_seconds,
                           bool maps_peers)
    : GpuWorld(std::make_unique<LoneRendezvous>(timeout_seconds), scratch_bytes, {},
               [&](const sync::Rendezvous& pes) {
                 Placement placement{std::vector<Placement::Partition>(pes.n_pes())};
                 placement.partitions[nvshmem().my_pe()] = {&gpu, gpu.utility_stream()};
                 return placement;
               }),
      gpu_(gpu),
      my_pe_(nvshmem().my_pe()),
      maps_peers_(maps_peers) {}

std::unique_ptr<Allocator> NvshmemWorld::attach(const Team& /*everyone*/) {
  const driver::OutsideCapture scope(gpu_);
  auto allocator = std::make_unique<GpuAllocator>(gpu_);
  failure_claim_ = allocator->allocate(sizeof(std::uint32_t)).memory;
  zero(my_pe_, failure_claim_.get(), sizeof(std::uint32_t));
  member(my_pe_).smallest_sm_count = gpu_.properties.sm_count;
  const bool maps_all = nvshmem().team_size(kSharedTeam) == n_pes();
  if (!maps_all || !maps_peers_) {
    if (!maps_all) require_network_transport();
    network_ = NvshmemStaging::prepare(take_zeroed(NvshmemStaging::kBytes), my_pe_,
                                       !orders_nic_writes_for_peers(gpu_), stream(my_pe_));
    member(my_pe_).network = &network_;
    driver::cuda().synchronize_stream(stream(my_pe_));
    nvshmem().barrier();
  }
  driver::cuda().synchronize_stream(stream(my_pe_));
  return allocator;
}

std::byte* NvshmemWorld::take_zeroed(std::size_t bytes) {
  const driver::OutsideCapture scope(gpu_);
  if (!std::exchange(holds_nvshmem_, true)) {
    // It counts its users, so the heap now outlasts a finalisation that we do not hear of.
    driver::NvshmemAttributes attributes;
    nvshmem().init(0, &attributes);
  }
  auto* memory = static_cast<std::byte*>(nvshmem().allocate(bytes));
  if (memory == nullptr) {
    throw Error(ErrorKind::out_of_memory,
                format("PE {}: NVSHMEM's heap has no room for the {} bytes that its kernels need",
                       my_pe_, bytes));
  }
  zero(my_pe_, memory, bytes);
  driver::cuda().synchronize_stream(stream(my_pe_));
  nvshmem().barrier();
  return memory;
}

void NvshmemWorld::release_nvshmem() {
  if (network(my_pe_) == nullptr && std::exchange(holds_nvshmem_, false)) nvshmem().finalize();
}

std::vector<int> NvshmemWorld::members_of(int team) {
  std::vector<int> members;
  if (team < 0 || team >= kMostTeams) return members;
  for (int rank = 0; rank < nvshmem().team_size(team); ++rank)
    members.push_back(nvshmem().translate(team, rank, kWorldTeam));
  return members;
}

std::byte* NvshmemWorld::team_flags(int team) {
  const std::lock_guard lock(mutex_);
  const std::size_t bytes = 2 * sizeof(std::int64_t) * n_pes();
  if (team_flags_ == nullptr) team_flags_ = take_zeroed(kMostTeams * bytes);
  return team_flags_ + team * bytes;
}

std::vector<std::int64_t> NvshmemWorld::offsets_from(const std::byte* address) const {
  std::vector<std::int64_t> offsets(n_pes());
  for (int pe = 0; pe < n_pes(); ++pe) {
    if (pe == my_pe_) continue;
    const auto* theirs = static_cast<const std::byte*>(nvshmem().address_on(address, pe));
    offsets[pe] =
        network(my_pe_) != nullptr
            ? static_cast<std::int64_t>(device::network_tag(pe, maps_peers_ && theirs != nullptr))
            : distance(address, theirs);
  }
  return offsets;
}

const ir::Symmetric* NvshmemWorld::find_symmetric(int /*pe*/, Extent extent) const {
  const std::byte* last = extent.start + std::max<std::size_t>(extent.bytes, 1) - 1;
  if (!nvshmem().address_on(extent.start, my_pe_) || !nvshmem().address_on(last, my_pe_))
    return nullptr;
  const std::lock_guard lock(mutex_);
  // Unless we hold it, NVSHMEM may have ended and started again elsewhere.
  if (peer_offsets_.empty() || !holds_nvshmem_) {
    const std::vector<std::int64_t> offsets = offsets_from(extent.start);
    if (offsets != peer_offsets_) {
      if (network(my_pe_) == nullptr) require_atomics(gpu_, extent.start, offsets);
      heap_.peer_offsets = peer_offsets_ = offsets;
    }
  }
  return &heap_;
}

const Team& NvshmemWorld::team_for_collectives(int pe, bool is_captured) {
  const std::lock_guard lock(mutex_);
  if (with_scratch_) return *with_scratch_;
  if (is_captured) {
    throw Error(ErrorKind::comm,
                format("PE {}: the first tile collective among NVSHMEM's PEs allocates, which a "
                       "CUDA graph cannot capture; launch the kernel once before",
                       pe));
  }
  Team team = whole_team(pe);
  team.scratch = take_zeroed(GpuWorld::scratch_bytes(team));
  team.scratch_copies = find_symmetric(pe, {static_cast<std::byte*>(team.scratch)});
  return with_scratch_.emplace(std::move(team));
}

void NvshmemWorld::submit(int pe, const Launch& launch, const std::function<void()>& enqueue) {
  const std::lock_guard lock(mutex_);
  GpuWorld::submit(pe, launch, enqueue);
}

}  // namespace tilewire::comm
