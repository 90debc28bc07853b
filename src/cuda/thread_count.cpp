#include "cuda/thread_count.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "cuda/analysis/effects.h"
#include "cuda/analysis/live_tiles.h"
#include "cuda/analysis/operand_axes.h"
#include "cuda/analysis/shared_layouts.h"
#include "cuda/plan.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

constexpr int kKiB = 1024;

int threads_for_products(const Kernel& kernel, const Target& target, std::int64_t largest) {
  std::int64_t accumulators = 0;
  std::int64_t most_rows = 0;
  walk(*kernel.body, [&](const Op& op) {
    if (op.code != OpCode::mma) return;
    const Type& sum = op.result()->type;
    accumulators += sum.size();
    most_rows = std::max(most_rows, sum.size() / sum.shape.back());
  });
  // Two warpgroups would share each row, and meet in shared memory for its every reduction. Two
  // CTAs of one warpgroup each do better, if both fit.
  constexpr int kOneWarpgroupsBytes = 80 * kKiB;
  if (most_rows <= 64 && (contains(*kernel.body, OpCode::reduce) || accumulators > largest) &&
      peak_of_live_tiles(kernel).bytes <= kOneWarpgroupsBytes &&
      4 * largest_iteration_bytes(kernel) <= target.chip().shared_bytes) {
    return kWarpgroup;
  }
  // More than two warpgroups would leave each thread too few registers for an accumulator.
  constexpr std::int64_t kOneWarpgroupHolds = std::int64_t{64} * 128;
  return std::max(accumulators, largest / 2) > kOneWarpgroupHolds ? 2 * kWarpgroup : kWarpgroup;
}

/// Eight elements of 16 bits fill an access. Four do where they are wider, and suit long arithmetic
/// better.
int elements_a_thread(const Kernel& kernel) {
  bool has_narrow_access = false;
  bool is_long = false;
  walk(*kernel.body, [&](const Op& op) {
    const bool on_tiles =
        std::ranges::any_of(op.results, [](const auto& x) { return !is_single(x.get()); });
    if (op.has(kReads) && on_tiles && byte_width(op.operands[0]->type.dtype) < 4)
      has_narrow_access = true;
    is_long =
        is_long ||
        (on_tiles && (op.code == OpCode::exp || op.code == OpCode::tanh || op.code == OpCode::log));
  });
  const bool is_local =
      !contains_if(*kernel.body, [](const Op& op) { return op.has(kNeedsWorld); });
  return is_local && (is_long || !has_narrow_access) ? 4 : 8;
}

}  // namespace

int largest_iteration_bytes(const Kernel& kernel) {
  std::map<const Region*, int> bytes{{nullptr, 0}};
  walk(*kernel.body, [&](const Op& op) {
    if (op.code != OpCode::mma || passes::loop_around(op) == nullptr) return;
    for (const Value* factor : {op.operands[0], op.operands[1]}) {
      const auto loaded = loaded_along(factor, static_cast<Axis>(factor->type.shape.size()) - 1);
      if (loaded && loaded->load->parent == op.parent) bytes[op.parent] += tile_bytes(factor->type);
    }
  });
  return std::ranges::max(bytes | std::views::values);
}

int choose_threads(const Kernel& kernel, const Target& target) {
  std::int64_t largest = 1;
  walk(*kernel.body, [&](const Op& op) {
    for (const auto& result : op.results) largest = std::max(largest, result->type.size());
  });
  const bool multiplies = contains(*kernel.body, OpCode::mma);
  if (const int hinted = kernel.hints.num_worker_warps * kWarp; hinted != 0) {
    constexpr std::int64_t kMostElements = 128;  // of one tile, in a thread's registers
    // WGMMA takes a warpgroup, and more than two have no registers for its accumulators.
    if (multiplies) {
      const bool fits_one = !contains_if(*kernel.body, [](const Op& op) {
        return op.code == OpCode::mma && op.result()->type.size() > kMostElements * kWarpgroup;
      });
      return hinted <= kWarpgroup && fits_one ? kWarpgroup : 2 * kWarpgroup;
    }
    return std::max(hinted,
                    static_cast<int>(std::min<std::int64_t>(largest / kMostElements, kWarpgroup)));
  }
  if (multiplies) return threads_for_products(kernel, target, largest);
  // An SM holds as many CTAs of two warps as of one, and each thread's work is then shorter. But
  // one warp alone reduces, or meets its peers, with no barrier.
  const bool crosses_threads = contains_if(*kernel.body, [](const Op& op) {
    return op.code == OpCode::reduce || op.code == OpCode::scan || op.has(kNeedsWorld);
  });
  const std::int64_t fewest = crosses_threads || largest < 2 * kWarp ? kWarp : 2 * kWarp;
  // Past 32 elements a thread, a few live tiles fill the registers.
  const std::int64_t few =
      std::clamp<std::int64_t>(largest / elements_a_thread(kernel), fewest, kWarpgroup);
  const std::int64_t most = largest > std::int64_t{32} * kKiB ? 1024 : 512;
  return static_cast<int>(std::clamp(largest / 32, few, most));
}

}  // namespace tilewire::cuda
