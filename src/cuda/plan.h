#pragma once

#include <string>
#include <vector>

#include "cuda/compile.h"
#include "ir/ir.h"

namespace tilewire::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kWarpgroup = 128;

/// The choices that the passes share. If one plan's shared memory does not fit, the next is tried.
struct Plan {
  Target target;
  int threads = 0;              // that hold tiles; a producer comes on top
  bool stage_loads = true;      // a producer copies the operands of products through rings
  bool overlap = true;          // products and stores stay in flight, which takes more buffers
  int scratch_bytes = 0;        // the most that one exchange between layouts may use
  int max_operand_bytes = 0;    // a product with larger operands is split
  bool rotate = true;           // a loop's last product runs beside the next iteration's arithmetic
  bool take_turns = true;       // and two warpgroups issue their products by turns
  bool roomy_producer = false;  // one that waits, switches maps or uses cp.async has more registers
  bool loads_in_place = false;  // a load takes narrower pieces, to spare a second copy of its tile

  [[nodiscard]] int thread_bits() const;

  /// The threads of a producer that uses `cp.async`. Only Hopper can take their registers back.
  [[nodiscard]] int copying_threads() const { return target.hopper() ? kWarpgroup : 2 * kWarp; }
};

/// The plans for a kernel, the fastest first.
std::vector<Plan> plans_for(const ir::Kernel& kernel, const Target& target);

/// Plans like `plan` that may suit the registers better, the fastest first.
std::vector<Plan> leaner_plans(const ir::Kernel& kernel, const Plan& plan);

/// Collects what the passes have to tell the user, each line's remark once.
class Remarks {
 public:
  void add(const ir::Op& op, std::string text);
  [[nodiscard]] const std::vector<Remark>& all() const { return remarks_; }

 private:
  std::vector<Remark> remarks_;
};

}  // namespace tilewire::cuda
