#pragma once

#include <mutex>

#include "comm/gpu/gpu_world.h"

namespace tilewire::comm {

/// The PEs of an NVSHMEM job that the program has started. The program owns their heap, streams and
/// barriers, and any of its threads may launch.
///
/// A launch in such a job is not collective, so the PEs' hosts never meet here. A PE that maps all
/// its peers joins alone. Only what needs symmetric memory of its own takes that from NVSHMEM, at
/// its first use, which is then collective.
class NvshmemWorld final : public GpuWorld {
 public:
  /// NVSHMEM must be running on `gpu`.
  static std::shared_ptr<NvshmemWorld> join(driver::Gpu& gpu, ScratchBytes scratch_bytes,
                                            double timeout_seconds, bool maps_peers);

  [[nodiscard]] int my_pe() const { return my_pe_; }
  /// The PEs of the team that has this handle in NVSHMEM, which does not check that one has.
  [[nodiscard]] static std::vector<int> members_of(int team);
  /// Two rows of an int64 for each PE, zero at first, on which that team's barriers count.
  std::byte* team_flags(int team);
  /// Lets the program's own finalisation end NVSHMEM, unless kernels are linked with it.
  void release_nvshmem();

  [[nodiscard]] const ir::Symmetric* find_symmetric(int pe, Extent extent) const override;
  [[nodiscard]] const char* allocators() const override {
    return "nvshmem.core.tensor, or another of NVSHMEM's allocators";
  }
  const Team& team_for_collectives(int pe, bool is_captured) override;
  void submit(int pe, const Launch& launch, const std::function<void()>& enqueue) override;

 private:
  NvshmemWorld(driver::Gpu& gpu, ScratchBytes scratch_bytes, double timeout_seconds,
               bool maps_peers);

  std::unique_ptr<Allocator> attach(const Team& everyone) override;
  [[nodiscard]] std::size_t scratch_bytes(const Team& /*team*/) const override { return 0; }
  [[nodiscard]] std::uint32_t* failure_claim(int /*pe*/) const override {
    return reinterpret_cast<std::uint32_t*>(failure_claim_.get());
  }

  /// Collective.
  std::byte* take_zeroed(std::size_t bytes);
  [[nodiscard]] std::vector<std::int64_t> offsets_from(const std::byte* address) const;

  driver::Gpu& gpu_;
  const int my_pe_;
  const bool maps_peers_;
  std::shared_ptr<std::byte> failure_claim_;
  device::Network network_{};

  mutable std::recursive_mutex mutex_;  // guards the rest, and the streams
  bool holds_nvshmem_ = false;
  std::byte* team_flags_ = nullptr;
  std::optional<Team> with_scratch_;
  /// The heap lies at one distance from each peer's, whatever comes and goes in it.
  mutable std::vector<std::int64_t> peer_offsets_;
  mutable ir::Symmetric heap_;
};

}  // namespace tilewire::comm
