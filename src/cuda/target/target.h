#pragma once

#include <cstdint>
#include <string>

#include "passes/simplify.h"

namespace tilewire::cuda {

struct Architecture;

/// How NVSHMEM's code comes into a kernel.
enum class Network : std::uint8_t {
  none,
  inlined,
  /// As functions. ptxas takes tens of seconds over them, and can fail if registers move between
  /// roles.
  called,
};

/// What a kernel is compiled for: a chip, a world, and what its launch can do for it.
struct Target {
  int sm = 90;  // compute capability, times ten
  /// Use only what every GPU from sm_80 on has: `mma.sync` and `cp.async`, no TMA or WGMMA.
  bool portable = false;
  int n_pes = 0;  // zero outside a world
  /// Peers may be on other GPUs, so their memory is ordered at system scope.
  bool system_scope = false;
  /// `multimem` may be used. Each array under a `multicast` operation then has a multicast address
  /// for exactly that operation's team; a team's scratch may still lack one.
  bool multicast = false;
  /// Unless `none`, some peers may be unmapped, and the kernel reaches them through NVSHMEM.
  Network network = Network::none;
  /// The launch lends memory in which the kernel writes tensor maps for views, peers and lists.
  bool switches_maps = true;
  /// The launch can start CTAs in clusters of two.
  bool launches_clusters = true;
  /// The kernel can record a timeline, and linger at random.
  bool observed = false;
  /// What it sends becomes visible no sooner than over a link.
  bool emulates_link = false;

  /// "sm_90a" is Hopper with TMA and WGMMA; any other name, such as "sm_90", is the portable path.
  static Target named(const std::string& architecture);

  [[nodiscard]] const Architecture& chip() const;
  [[nodiscard]] bool spans_network() const { return network != Network::none; }
  /// NVRTC's name for it, such as "sm_90a".
  [[nodiscard]] std::string architecture() const;
  [[nodiscard]] passes::NativeOps native_ops() const;

  bool operator==(const Target&) const = default;
};

}  // namespace tilewire::cuda
