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

/// Gives each product its unit, and puts its operands where that unit reads them. A load that only
/// feeds products becomes an asynchronous copy into a ring.
void lower_products(ir::Kernel& kernel, const Plan& plan, Remarks& remarks);

/// Gives every tile a layout, and inserts `convert_layout` where two disagree. Products come first,
/// then the largest accesses; index arithmetic is recomputed in each layout that needs it.
void assign_layouts(ir::Kernel& kernel, const Plan& plan, Remarks& remarks);

/// Sends a stored tile through shared memory and TMA, where its layout is a poor one for storing.
void use_tma_stores(ir::Kernel& kernel, const Plan& plan, Remarks& remarks);

/// In a loop whose WGMMAs only accumulate, lets each run on while the next iteration's is issued.
void overlap_products(ir::Kernel& kernel, const Plan& plan, Remarks& remarks);

/// Makes the producer wait where its loads depend on what the consumers did earlier in the block.
/// Runs before `schedule_blocks`, whose loop would make every block seem to depend on the last.
void order_producer(ir::Kernel& kernel, Remarks& remarks);

/// Decides how thread blocks find the grid's blocks, and wraps the body in that loop. Also gives
/// loops that wait their way out of a dead world.
ir::Schedule schedule_blocks(ir::Kernel& kernel, const Plan& plan);

/// Wraps the body in one role, or, if it has rings, in a producer that runs the copies and the
/// waits that guard them, and consumers that run the rest. Scalars are computed by both, or sent.
void split_roles(ir::Kernel& kernel, const Plan& plan);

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
