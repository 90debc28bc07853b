#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include "cuda/compile.h"
#include "ir/argument.h"
#include "tilewire/device/abi.h"

/// From a launch's arguments to the parameters of `cuLaunchKernel`, with no call to the driver.
namespace tilewire::cuda {

/// The arguments of `cuTensorMapEncodeTiled`. Axis 0 is the innermost, element strides are 1, there
/// is no interleave, and what lies outside the array reads as zero.
struct TensorMapRequest {
  void* address = nullptr;
  DType dtype = DType::uint8;  // an unsigned one moves bits, and tfloat32 rounds them
  int rank = 0;
  std::array<std::uint64_t, 5> extents{};
  std::array<std::uint64_t, 4> stride_bytes{};  // of axes 1 and up
  std::array<std::uint32_t, 5> box{};
  int swizzle_bytes = 0;  // 0, 32, 64 or 128

  bool operator==(const TensorMapRequest&) const = default;
};

/// How many blocks of a PE can be in collectives at once, in a world whose smallest PE has these
/// SMs.
int collective_slots(int sm_count);

/// The bytes of symmetric, zeroed memory that a team's tile collectives need on each member.
std::size_t collective_scratch_bytes(int members, int slots);

/// What the runtime lends to one launch. Addresses are the device's.
struct LaunchResources {
  /// For a persistent schedule: how many CTAs are resident at once on the stream's SMs.
  int resident_ctas = 0;
  /// For the clustered schedule: use clusters even where they are unlikely to pay.
  bool insists_on_clusters = false;
  /// For the dynamic schedule: the words of `Grid::counter`, which no concurrent launch uses.
  std::uint32_t* counter = nullptr;
  /// 256 zero bytes, then 256 that may be overwritten: where the maps of empty arrays point.
  std::byte* nowhere = nullptr;
  /// For a kernel compiled for a world.
  device::World world{};
  /// For a kernel with collectives: the world as a team, and the slots in every team's scratch.
  const ir::Team* everyone = nullptr;
  int collective_slots = 0;
  /// For a kernel that calls NVSHMEM.
  device::Network network{};
  /// For a kernel that emulates a link.
  device::LinkModel link{};
  const ir::Symmetric* link_clocks = nullptr;
  /// For a kernel compiled to be observed.
  device::Observation observation{};

  std::function<void(const TensorMapRequest&, device::TensorMap&)> encode_map;
  /// Gives the device a copy of `words` that lasts as long as the launch; for list arguments.
  std::function<const void*(std::span<const std::int64_t> words)> upload;
  /// Device memory, aligned to 128 bytes, that no concurrent launch uses; for tensor maps.
  std::function<void*(std::size_t bytes)> workspace;
};

/// Receives a grid of CTAs, whether they go in clusters of two, and their `kernelParams`.
using Submit =
    std::function<void(const std::array<unsigned, 3>& blocks, bool in_clusters, void** parameters)>;

/// Calls `submit` once, or more often for a grid that is too tall for one launch, or never for an
/// empty grid, unless its schedule is dynamic.
void invoke(const Program& program, std::span<const ir::Argument> arguments, const ir::Grid& grid,
            const LaunchResources& resources, const Submit& submit);

/// The largest grid of a cooperative kernel of which `resident` CTAs fit.
std::int64_t most_cooperative_blocks(const Program& program, std::int64_t resident, int slots);

/// The error to raise for what a kernel of `program` recorded on PE `pe`.
Error explain(const Program& program, const device::Failure& failure, int pe, double timeout_s);

}  // namespace tilewire::cuda
