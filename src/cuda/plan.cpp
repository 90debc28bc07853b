#include "cuda/plan.h"

#include <algorithm>
#include <cstdlib>

#include "cuda/analysis/effects.h"
#include "cuda/analysis/element_bits.h"
#include "cuda/analysis/live_tiles.h"
#include "cuda/thread_count.h"
#include "support/format.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

constexpr int kKiB = 1024;
constexpr int kRegistersBesideTiles = 48;  // addresses, scalars and a product's fragments

}  // namespace

bool is_left_out(std::string_view optimisation) {
  const char* names = std::getenv("TILEWIRE_LEAVE_OUT");
  return names != nullptr && std::string_view(names).find(optimisation) != std::string_view::npos;
}

int Plan::thread_bits() const { return log2_of(threads); }

int Plan::most_registers() const {
  // Two warpgroups beside a producer have a little less than the 255 that a thread can name.
  return std::min(threads == 2 * kWarpgroup ? 232 : 255, kSmRegisters / threads);
}

std::vector<Plan> plans_for(const Kernel& kernel, const Target& target) {
  const int shared = target.chip().shared_bytes;
  Plan whole{.target = target,
             .threads = choose_threads(kernel, target),
             .scratch_bytes = 32 * kKiB,
             .max_operand_bytes = shared - 2 * kKiB,
             .prefetch = !is_left_out("prefetch"),
             .skew = !is_left_out("rotation"),
             .ping_pong = !is_left_out("turns")};
  whole.registers = static_cast<int>(peak_of_live_tiles(kernel).bytes / whole.threads / 4) +
                    kRegistersBesideTiles;
  // Without products, other CTAs hide a signal's fence, and more warps would make room for fewer.
  const bool has_use =
      contains(*kernel.body, OpCode::mma) || contains(*kernel.body, OpCode::copy_array);
  whole.transfer_roles = has_use && whole.allows_transfer_roles() && !is_left_out("transfers") &&
                         contains_if(*kernel.body, [](const Op& op) {
                           return op.attrs.flag(Attr::async) || op.attrs.flag(Attr::transfers);
                         });
  whole.target.switches_maps = target.switches_maps && !is_left_out("maps");
  whole.target.launches_clusters = target.launches_clusters && !is_left_out("pairs");

  Plan sliced = whole;
  sliced.remark = "the operands exceed shared memory, so they pass through it in slices";
  sliced.slices_operands = true;
  sliced.max_operand_bytes = 2 * shared;

  Plan serial = whole;
  serial.remark =
      "shared memory ran short, so products and stores do not overlap other work; smaller tiles "
      "would fit";
  serial.overlap = serial.prefetch = false;
  serial.scratch_bytes = 16 * kKiB;
  serial.max_operand_bytes = shared - 18 * kKiB;

  Plan unstaged = serial;
  unstaged.remark = "shared memory ran short, so no load is pipelined; smaller tiles would fit";
  unstaged.stage_loads = unstaged.transfer_roles = false;
  unstaged.max_operand_bytes = shared / 2;

  Plan smallest = unstaged;
  smallest.scratch_bytes = 4 * kKiB;
  smallest.max_operand_bytes = 16 * kKiB;

  // Whole tiles that fit only once leave nothing to load ahead into.
  if (2 * largest_iteration_bytes(kernel) > shared) std::swap(whole, sliced);
  std::vector<Plan> plans{whole, sliced, serial, unstaged, smallest};
  // TMA's additions are atomic only within the GPU. Their buffers are the first thing to go.
  if (contains(*kernel.body, OpCode::atomic) && !target.system_scope && !is_left_out("additions")) {
    plans[0].remark +=
        (whole.remark.empty() ? "" : "; ") +
        std::string("shared memory ran short, so the threads make the atomic additions");
    plans.insert(plans.begin(), whole)->tma_additions = true;
  }
  return plans;
}

std::vector<Plan> leaner_plans(const Kernel& kernel, const Plan& plan) {
  if (is_left_out("retries")) return {};
  std::vector<Plan> plans;
  const auto add = [&](Plan base, const std::string& cost) -> Plan& {
    base.remark = cost.empty() ? "" : "registers ran short, so " + cost;
    return plans.emplace_back(std::move(base));
  };
  add(plan, "").roomy_producer = true;
  Plan lean = plan;
  lean.prefetch = false;
  lean.registers = plan.most_registers();
  add(lean, "fewer loads are in flight");
  add(lean, "some loads move less than 16 bytes a thread").loads_in_place = true;
  add(lean, "products do not overlap the arithmetic between them").skew = false;
  add(plans.back(), "products run in the order they were written").hoist = false;
  add(plans.back(), "each product is awaited at once").defer_waits = false;
  // Two warpgroups can use the whole register file, so more threads would gain nothing.
  const bool is_hinted = kernel.hints.num_worker_warps != 0;
  if (plan.threads < 2 * kWarpgroup && (!is_hinted || contains(*kernel.body, OpCode::mma)))
    add(plan, format("a block has {} threads", 2 * kWarpgroup)).threads = 2 * kWarpgroup;
  return plans;
}

}  // namespace tilewire::cuda
