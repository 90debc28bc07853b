#include "comm/gpu/links.h"

#include <algorithm>
#include <mutex>
#include <set>

#include "comm/gpu/nvshmem_allocator.h"
#include "comm/world.h"
#include "driver/nvml.h"
#include "support/format.h"
#include "support/packing.h"

namespace tilewire::comm {
namespace {

using driver::DeviceAttribute;
using driver::HandleType;

constexpr const char* kStart = "the start of the world";

/// What a PE tells the others of its GPU.
struct GpuInfo {
  driver::Uuid uuid;
  int sm_count;
  bool descriptors;
  bool fabric;
  bool multicast;
  bool maps_peers;
};

std::vector<GpuInfo> gather_gpus(const Team& everyone, const driver::Gpu& gpu, int sm_count,
                                 const LinkOptions& options) {
  std::vector<GpuInfo> gpus;
  for (const std::string& bytes : everyone.run_collective(kStart, [&] {
         return pack(GpuInfo{driver::uuid_of(gpu.ordinal), sm_count,
                             gpu.offers(DeviceAttribute::descriptor_handles),
                             gpu.offers(DeviceAttribute::fabric_handles),
                             options.multicast && gpu.offers(DeviceAttribute::multicast),
                             options.maps_peers});
       })) {
    gpus.push_back(unpack<GpuInfo>(bytes));
  }
  return gpus;
}

bool can_multicast(const std::vector<GpuInfo>& gpus) {
  std::set<driver::Uuid> distinct;
  for (const GpuInfo& info : gpus) distinct.insert(info.uuid);
  return gpus.size() > 1 && distinct.size() == gpus.size() &&
         std::ranges::all_of(gpus, &GpuInfo::multicast);
}

/// For two GPUs of this machine. The driver knows only those that this process can see.
bool reaches_with_atomics(const driver::Gpu& gpu, const driver::Uuid& theirs, int pe) {
  for (int other = 0; other < driver::gpu_count(); ++other) {
    if (driver::uuid_of(other) != theirs) continue;
    return other == gpu.ordinal || are_linked(gpu.ordinal, other);
  }
  try {
    return driver::has_peer_atomics(driver::uuid_of(gpu.ordinal), theirs);
  } catch (const Error& error) {
    throw Error(ErrorKind::comm,
                format("the GPU of PE {} is hidden from it, and NVML cannot tell whether atomics "
                       "reach that ({}); name every PE's GPU in CUDA_VISIBLE_DEVICES",
                       pe, error.what()));
  }
}

/// Collective. PCIe lets a peer's memory be mapped, but its atomics would silently lose updates.
/// Only NVLink maps that of another machine.
void require_atomics(const Team& everyone, const driver::Gpu& gpu,
                     const std::vector<GpuInfo>& gpus) {
  everyone.run_collective("a check of the links", [&] {
    for (int pe = 0; pe < everyone.size; ++pe) {
      if (!everyone.rendezvous().is_neighbour(pe)) continue;
      if (reaches_with_atomics(gpu, gpus[pe].uuid, pe)) continue;
      throw Error(ErrorKind::comm, format("its GPU cannot run atomics on the memory of PE {}", pe));
    }
    return "";
  });
}

/// Collective. A process has one NVSHMEM heap, whose staging memory two worlds cannot share.
void claim_nvshmem(const Team& everyone) {
  static std::mutex mutex;
  static std::weak_ptr<World> user;
  everyone.run_collective(kStart, [&] {
    const std::lock_guard lock(mutex);
    if (const std::shared_ptr<World> other = user.lock(); other && !other->closed()) {
      throw Error(ErrorKind::comm, "another world of its process talks through NVSHMEM");
    }
    user = everyone.world->weak_from_this();
    return "";
  });
}

/// Runs collective steps that fail on all PEs or on none, and keeps the reasons.
class Attempts {
 public:
  explicit Attempts(const Team& everyone) : everyone_(everyone) {}

  bool succeeds(const std::function<void()>& step) {
    try {
      step();
      return true;
    } catch (const Error& error) {
      everyone_.world->throw_if_failed(everyone_.pe);
      note(error.what());
      return false;
    }
  }

  void note(const std::string& reason) { reasons_ += "\n  " + reason; }
  [[nodiscard]] const std::string& reasons() const { return reasons_; }

 private:
  const Team& everyone_;
  std::string reasons_;
};

}  // namespace

bool are_linked(int gpu, int other) {
  for (const auto& [from, to] : {std::pair(gpu, other), std::pair(other, gpu)}) {
    for (auto needed : {driver::PeerAttribute::access, driver::PeerAttribute::native_atomics}) {
      int present = 0;
      driver::cuda().peer_attribute(&present, needed, from, to);
      if (!present) return false;
    }
  }
  return true;
}

Links find_links(const Team& everyone, driver::Gpu& gpu, driver::Stream stream,
                 const LinkOptions& options) {
  const std::vector<GpuInfo> gpus =
      gather_gpus(everyone, gpu, gpu.sm_count_of(stream, false), options);
  const bool multicast = can_multicast(gpus);
  const bool one_process = everyone.rendezvous().are_local(everyone);
  const bool one_machine = everyone.rendezvous().are_neighbours(everyone);

  Links links{
      .allocator = std::make_unique<GpuAllocator>(gpu),
      .smallest_sm_count = std::ranges::min(gpus, {}, &GpuInfo::sm_count).sm_count,
      .is_on_one_gpu = std::ranges::count(gpus, gpus[0].uuid, &GpuInfo::uuid) == std::ssize(gpus)};
  Attempts attempts(everyone);
  const auto can_share_by = [&](HandleType type, bool GpuInfo::*offered) {
    return std::ranges::all_of(gpus, offered) && attempts.succeeds([&] {
      links.allocator = make_vmm_allocator(everyone, gpu, type, multicast);
    });
  };
  if (one_process) {
    // Only virtual memory can be bound to a multicast object.
    if (multicast) can_share_by(HandleType::descriptor, &GpuInfo::descriptors);
    return links;
  }
  const bool maps_peers = std::ranges::all_of(gpus, &GpuInfo::maps_peers);
  const bool has_atomics = attempts.succeeds([&] { require_atomics(everyone, gpu, gpus); });
  if (maps_peers && has_atomics) {
    if (can_share_by(HandleType::fabric, &GpuInfo::fabric)) return links;
    if (one_machine && can_share_by(HandleType::descriptor, &GpuInfo::descriptors)) return links;
  }
  if (!one_machine) attempts.note("they are on several machines");
  // Where GPUs have no atomics NVSHMEM needs a NIC for them, and one machine may have none.
  if ((!one_machine || (!maps_peers && has_atomics)) && attempts.succeeds([&] {
        claim_nvshmem(everyone);
        links.allocator = std::make_unique<NvshmemAllocator>(everyone, gpu, stream, maps_peers,
                                                             options.team_heap_bytes);
      })) {
    return links;
  }
  // The first PE to throw fails the world. By then all must know why, or they would blame that PE.
  try {
    everyone.run_collective(kStart, [] { return ""; });
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::peer_failed) throw;
  }
  throw Error(ErrorKind::unreachable,
              "The PEs cannot reach each other's GPU memory:" + attempts.reasons());
}

}  // namespace tilewire::comm
