#include "cuda/plan.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <ranges>

#include "cuda/analysis/effects.h"
#include "cuda/analysis/element_bits.h"
#include "cuda/analysis/live_tiles.h"
#include "cuda/analysis/operand_axes.h"
#include "cuda/analysis/shared_layouts.h"
#include "passes/flow.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

constexpr int kKiB = 1024;
constexpr int kRegistersBesideTiles = 48;  // addresses, scalars and a product's fragments

/// The most bytes that one loop's iteration loads for its products.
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

int choose_threads(const Kernel& kernel, const Target& target) {
  if (kernel.hints.num_worker_warps != 0) return kernel.hints.num_worker_warps * kWarp;
  std::int64_t largest = 1;
  walk(*kernel.body, [&](const Op& op) {
    for (const auto& result : op.results) largest = std::max(largest, result->type.size());
  });
  if (contains(*kernel.body, OpCode::mma)) return threads_for_products(kernel, target, largest);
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

/// For measuring what one optimisation gains.
bool is_left_out(std::string_view optimisation) {
  const char* names = std::getenv("TILEWIRE_LEAVE_OUT");
  return names != nullptr && std::string_view(names).find(optimisation) != std::string_view::npos;
}

}  // namespace

int Plan::thread_bits() const { return log2_of(threads); }

int Plan::most_registers() const {
  // Two warpgroups beside a producer have a little less than the 255 that a thread can name.
  return std::min(threads == 2 * kWarpgroup ? 232 : 255, kSmRegisters / threads);
}

std::vector<Plan> plans_for(const Kernel& kernel, const Target& target) {
  const int threads = choose_threads(kernel, target);
  const int shared = target.chip().shared_bytes;
  const int registers =
      static_cast<int>(peak_of_live_tiles(kernel).bytes / threads / 4) + kRegistersBesideTiles;
  std::vector<Plan> plans{
      {target, threads, registers, true, true, 32 * kKiB, shared - 2 * kKiB},
      {target, threads, registers, true, true, 32 * kKiB, 2 * shared, /*slices_operands=*/true},
      {target, threads, registers, true, false, 16 * kKiB, shared - 18 * kKiB},
      {target, threads, registers, false, false, 16 * kKiB, shared / 2},
      {target, threads, registers, false, false, 4 * kKiB, 16 * kKiB},
  };
  // Whole tiles that fit only once leave nothing to load ahead into.
  if (2 * largest_iteration_bytes(kernel) > shared) std::swap(plans[0], plans[1]);
  for (Plan& plan : plans) {
    plan.prefetch = plan.overlap && !is_left_out("prefetch");
    plan.skew = !is_left_out("rotation");
    plan.ping_pong = !is_left_out("turns");
    plan.target.switches_maps = target.switches_maps && !is_left_out("maps");
    plan.target.launches_clusters = target.launches_clusters && !is_left_out("pairs");
  }
  return plans;
}

std::vector<Plan> leaner_plans(const Kernel& kernel, const Plan& plan) {
  if (is_left_out("retries")) return {};
  Plan lean = plan;
  lean.prefetch = false;
  lean.registers = plan.most_registers();
  std::vector<Plan> plans{plan, lean, lean, lean, lean, lean};
  plans[0].roomy_producer = true;
  plans[2].loads_in_place = true;
  plans[3].skew = plans[4].skew = plans[5].skew = false;
  plans[4].hoist = plans[5].hoist = false;
  plans[5].defer_waits = false;
  // Two warpgroups can use the whole register file, so more threads would gain nothing.
  if (kernel.hints.num_worker_warps == 0 && plan.threads < 2 * kWarpgroup)
    plans.emplace_back(plan).threads = 2 * kWarpgroup;
  return plans;
}

}  // namespace tilewire::cuda
