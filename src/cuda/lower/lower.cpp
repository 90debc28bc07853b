#include "cuda/lower/lower.h"

#include "cuda/lower/passes.h"
#include "ir/verify.h"
#include "passes/common_values.h"
#include "passes/dead_code.h"

namespace tilewire::cuda {

Lowered lower(const ir::Kernel& source, const Plan& plan, const PassObserver& observe) {
  Lowered lowered{ir::clone(source)};
  ir::Kernel& kernel = lowered.kernel;
  Remarks& remarks = lowered.remarks;
  const auto run = [&](std::string_view name, const auto& pass, auto&&... arguments) {
    pass(arguments...);
    if (observe) observe(name, kernel);
  };

  const std::vector<ir::OpCode> prologue = lift_first_wait(kernel);
  run("transpose_products", transpose_products, kernel, plan);
  run("legalise_products", legalise_products, kernel, plan);
  run("lower_transfers", lower_transfers, kernel, plan, remarks);
  run("lower_copies", lower_copies, kernel, plan, remarks);
  run("expand_rearrangements", expand_rearrangements, kernel);
  run("carry_offsets", carry_offsets, kernel);
  run("merge_common_values", passes::merge_common_values, *kernel.body);
  run("remove_dead_code", passes::remove_dead_code, *kernel.body);
  if (plan.target.spans_network()) run("route_over_network", route_over_network, kernel);
  run("choose_units", choose_units, kernel, plan, remarks);
  if (plan.slices_operands) run("slice_operands", slice_operands, kernel);
  run("stage_loads", stage_loads, kernel, plan, remarks);
  run("place_operands", place_operands, kernel, plan);
  if (plan.prefetch) run("prefetch_loads", prefetch_loads, kernel, plan);
  if (plan.prefetch) run("hoist_loads", hoist_loads, kernel, plan);
  run("assign_layouts", assign_layouts, kernel, plan, remarks);
  run("use_tma_stores", use_tma_stores, kernel, plan, remarks);
  if (plan.slices_operands) run("share_channels", share_channels, kernel, Sharing::within_loops);
  run("schedule_products", schedule_products, kernel, plan, remarks);
  run("share_channels", share_channels, kernel, Sharing::between_loops);
  run("assign_sender", assign_sender, kernel, plan);
  run("order_producer", order_producer, kernel, remarks);
  run("split_producer", split_producer, kernel, plan);
  run("schedule_blocks", [&] { lowered.schedule = schedule_blocks(kernel, plan); });
  run("swizzle_blocks", swizzle_blocks, kernel);
  if (lowered.schedule == ir::Schedule::direct)
    run("version_by_extents", version_by_extents, kernel);
  run("split_roles", split_roles, kernel);
  run("let_producer_run_ahead", let_producer_run_ahead, kernel);
  run("allocate_warps", allocate_warps, kernel, plan);
  run("switch_maps", switch_maps, kernel);
  run("form_clusters", [&] {
    if (lowered.schedule == ir::Schedule::static_persistent && form_clusters(kernel, plan))
      lowered.schedule = ir::Schedule::clustered;
  });
  run("lower_exchanges", lower_exchanges, kernel, plan);
  run("plan_shared_memory", [&] { lowered.shared_bytes = plan_shared_memory(kernel, plan); });
  // Barriers follow from the bytes that buffers share, so they come after the plan.
  run("insert_barriers", insert_barriers, kernel);
  ir::Cursor start = ir::Cursor::at_start(*kernel.body, kernel.location);
  for (const ir::OpCode code : prologue) start.add(code);
  ir::verify(kernel);
  return lowered;
}

}  // namespace tilewire::cuda
