#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cuda/remarks.h"
#include "cuda/target/architecture.h"
#include "cuda/target/target.h"
#include "ir/ir.h"

namespace tilewire::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kWarpgroup = 128;
inline constexpr int kSmRegisters = 64 * 1024;

/// The choices that the passes share. If one plan's shared memory does not fit, the next is tried.
struct Plan {
  Target target;
  int threads = 0;               // that hold tiles; a producer comes on top
  int registers = 0;             // an estimate of what such a thread needs
  bool stage_loads = true;       // a producer copies the operands of products through channels
  bool overlap = true;           // products and stores stay in flight, which takes more buffers
  int scratch_bytes = 0;         // the most that one exchange between layouts may use
  int max_operand_bytes = 0;     // a product with larger operands is split
  bool slices_operands = false;  // large ones pass through one channel, a slice at a time
  bool prefetch = true;          // loads that feed no product are issued early
  bool defer_waits = true;       // a product is awaited only where it is needed
  bool hoist = true;             // a loop's products are issued as soon as their operands exist
  bool skew = true;              // and those that only accumulate, an iteration late
  bool ping_pong = true;         // in such a loop, the two consumer warpgroups ping-pong
  bool roomy_producer = false;  // one that waits, switches maps or uses cp.async has more registers
  bool loads_in_place = false;  // a load takes narrower pieces, to spare a second copy of its tile
  bool transfer_roles = false;  // warps of their own make `async` operations and `transfers`
  bool tma_additions = false;   // atomic additions to a box pass through shared memory
  std::string remark;           // what it gives up, if anything

  [[nodiscard]] int thread_bits() const;
  /// That a thread can have, with one CTA on the SM.
  [[nodiscard]] int most_registers() const;
  /// For two warpgroups: whether the hints ask for several CTAs of `all_threads` on an SM, and two
  /// have the registers.
  [[nodiscard]] bool shares_sm(const ir::Hints& hints, int all_threads) const {
    return hints.occupancy > 1 && threads > kWarpgroup && all_threads < 3 * kWarpgroup &&
           2 * all_threads * registers <= kSmRegisters;
  }

  [[nodiscard]] bool allows_transfer_roles() const {
    return target.chip().tma && !target.spans_network() && stage_loads && threads <= 4 * kWarpgroup;
  }

  /// The threads of a producer that uses `cp.async`. Few chips can take their registers back, and
  /// only those of one warpgroup, which the roles for transfers share.
  [[nodiscard]] int copying_threads() const {
    return target.chip().setmaxnreg && !transfer_roles ? kWarpgroup : 2 * kWarp;
  }
};

/// For measuring what one optimisation gains.
bool is_left_out(std::string_view optimisation);

/// The plans for a kernel, the fastest first.
std::vector<Plan> plans_for(const ir::Kernel& kernel, const Target& target);

/// Plans like `plan` that may suit the registers better, the fastest first.
std::vector<Plan> leaner_plans(const ir::Kernel& kernel, const Plan& plan);

}  // namespace tilewire::cuda
