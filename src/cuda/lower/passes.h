#pragma once

#include "cuda/plan.h"
#include "ir/ir.h"

/// The steps from a simplified kernel to one that the emitter can print, in the order they run.
namespace tilewire::cuda {

/// Rewrites a product that no unit can take as it is: too large for shared memory, with a float16
/// accumulator, or on 8-bit floats that need widening or exact sums.
void legalise_products(ir::Kernel& kernel, const Plan& plan);

/// Expresses cat, extract, insert and repack with broadcasts, selects and reductions, whose layout
/// rules are general. Where the parts already lie in one thread, the selects fold away.
void expand_rearrangements(ir::Kernel& kernel);

/// For a world that spans a network: marks the accesses that may have to go through NVSHMEM, and
/// refuses those that cannot.
void route_over_network(ir::Kernel& kernel);

/// Gives each product its unit: WGMMA, `mma.sync` or plain multiply-adds.
void choose_units(ir::Kernel& kernel, const Plan& plan, Remarks& remarks);

/// Turns the loads and gathers that feed products into asynchronous copies into rings. A product
/// reads its stage in place where it can; otherwise the tile goes on from there into registers.
void stage_loads(ir::Kernel& kernel, const Plan& plan, Remarks& remarks);

/// Puts the operands that are still in registers where their unit reads them, and awaits each
/// WGMMA.
void place_operands(ir::Kernel& kernel, const Plan& plan);

/// Gives every tile a layout, and inserts `convert_layout` where two disagree. Products come first,
/// then the largest accesses; index arithmetic is recomputed in each layout that needs it.
void assign_layouts(ir::Kernel& kernel, const Plan& plan, Remarks& remarks);

/// Sends a stored tile through shared memory and TMA, where its layout is a poor one for storing.
void use_tma_stores(ir::Kernel& kernel, const Plan& plan, Remarks& remarks);

/// In a loop whose WGMMAs only accumulate, lets each run on while the next iteration's is issued.
/// Any other loop of products is rotated, if it can be.
void overlap_products(ir::Kernel& kernel, const Plan& plan, Remarks& remarks);

/// If a loop's last WGMMA only accumulates, moves it behind the next iteration's earlier WGMMAs, so
/// that it runs beside the arithmetic on their results. Returns whether it did.
bool rotate_last_product(ir::Op& loop, const Plan& plan);

/// Lets loops that follow each other, or that lie in exclusive branches, use the same ring. Each
/// then has all the stages, and the next loop's loads start while the last one's products still
/// run.
void share_rings(ir::Kernel& kernel);

/// Makes the producer wait where its loads depend on what the consumers did earlier in the block.
/// Runs before `schedule_blocks`, whose loop would make every block seem to depend on the last.
void order_producer(ir::Kernel& kernel, Remarks& remarks);

/// Decides how thread blocks find the grid's blocks, and wraps the body in that loop. Also gives
/// loops that wait their way out of a dead world.
ir::Schedule schedule_blocks(ir::Kernel& kernel, const Plan& plan);

/// Wraps the body in one role, or, if it has rings, in a producer that runs the copies and the
/// waits that guard them, and consumers that run the rest. Scalars are computed by both, or sent.
void split_roles(ir::Kernel& kernel, const Plan& plan);

/// Gives each TMA operation on a view, a peer's copy or a list's item a tensor map of its own,
/// which the role rewrites whenever the array changes.
void switch_maps(ir::Kernel& kernel);

/// For strided workers: joins them in clusters of two, whose producers read the tiles that they
/// have in common only once. Returns whether it did.
bool pair_workers(ir::Kernel& kernel, const Plan& plan);

/// Lets TMA move the tile of a `comm.copy`: a load with the highest latency hint, which is only
/// stored.
void use_bulk_copies(ir::Kernel& kernel, const Plan& plan, Remarks& remarks);

/// Moves through shared memory whatever crosses threads: layout conversions, reductions across
/// warps, and results that only one of several copies has.
void lower_exchanges(ir::Kernel& kernel, const Plan& plan);

/// Places buffers and rings, and gives the rings the stages that fit. Returns the bytes used, which
/// exceed the target's if even the fewest stages do not fit.
int plan_shared_memory(ir::Kernel& kernel, const Plan& plan);

/// A block is one logical thread, so puts a barrier between accesses that different threads may
/// make to one place, before a release and after an acquire.
void insert_barriers(ir::Kernel& kernel);

}  // namespace tilewire::cuda
