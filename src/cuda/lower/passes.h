#pragma once

#include "cuda/plan.h"
#include "ir/ir.h"

/// The steps from a simplified kernel to one that the emitter can print, in the order they run.
namespace tilewire::cuda {

/// Takes out a wait for the previous kernel that precedes all of a block's work, so that it
/// constrains no pass. Returns what the CTA's threads must run in its place, before anything else.
std::vector<ir::OpCode> lift_first_wait(ir::Kernel& kernel);

/// Computes a product's transpose, as B' A', where that reaches a faster unit or lets it read its
/// operands better.
void transpose_products(ir::Kernel& kernel, const Plan& plan);

/// Rewrites a product that no unit can take as it is: too large for shared memory, with a float16
/// accumulator, or on 8-bit floats that need widening or exact sums.
void legalise_products(ir::Kernel& kernel, const Plan& plan);

/// Has the CTAs draw the launch's transfers from a counter: by a warp of their own if TMA can make
/// them all, and else by the consumers, before their first block.
void lower_transfers(ir::Kernel& kernel, const Plan& plan, Remarks& remarks);

/// Turns each `copy` into a bulk copy by TMA, with a load and a store where that cannot be.
void lower_copies(ir::Kernel& kernel, const Plan& plan, Remarks& remarks);

/// Expresses cat, extract, insert and repack with broadcasts, selects and reductions, whose layout
/// rules are general. Where the parts already lie in one thread, the selects fold away.
void expand_rearrangements(ir::Kernel& kernel);

/// Where a loop or a branch only adds scalars to an integer tile, as in `columns += 64`, it carries
/// the total shift instead. The tile is then index arithmetic, which a producer can repeat.
void carry_offsets(ir::Kernel& kernel);

/// For a world that spans a network: marks the accesses that may have to go through NVSHMEM, and
/// refuses those that cannot.
void route_over_network(ir::Kernel& kernel);

/// Gives each product its unit: WGMMA, `mma.sync` or plain multiply-adds.
void choose_units(ir::Kernel& kernel, const Plan& plan, Remarks& remarks);

/// Cuts a product on large loaded operands along K, and loads each slice right before its part of
/// the product. Tiles that could not all lie in shared memory then stream through it.
void slice_operands(ir::Kernel& kernel);

/// Turns the loads and gathers that feed products into asynchronous copies into channels. A product
/// reads its stage in place where it can; otherwise the tile goes on from there into registers.
void stage_loads(ir::Kernel& kernel, const Plan& plan, Remarks& remarks);

/// Puts the operands that are still in registers where their unit reads them.
void place_operands(ir::Kernel& kernel, const Plan& plan);

/// Makes a loop's other loads an iteration ahead, into registers, as far as those suffice.
void prefetch_loads(ir::Kernel& kernel, const Plan& plan);

/// Issues loads together, ahead of the arithmetic and the other arrays' stores between them.
void hoist_loads(ir::Kernel& kernel, const Plan& plan);

/// Gives every tile a layout, and inserts `convert_layout` where two disagree. Products come first,
/// then the largest accesses; index arithmetic is recomputed in each layout that needs it.
void assign_layouts(ir::Kernel& kernel, const Plan& plan, Remarks& remarks);

/// Sends a stored tile through shared memory and TMA, where its layout is a poor one for storing.
/// Atomic additions to a box go the same way in any layout, since threads would stall on them.
void use_tma_stores(ir::Kernel& kernel, const Plan& plan, Remarks& remarks);

/// Orders each loop's asynchronous products by their dependences, so that the tensor cores have
/// work while the threads compute, and awaits each product where it is first needed.
void schedule_products(ir::Kernel& kernel, const Plan& plan, Remarks& remarks);

enum class Sharing : std::uint8_t { between_loops, within_loops };

/// Lets loops that follow each other, or that lie in exclusive branches, use the same channel. Each
/// then has all the stages, and the next loop's loads start while the last one's products still
/// run.
/// Within loops, the loads of one iteration share it too.
void share_channels(ir::Kernel& kernel, Sharing sharing);

/// Gives the block's `async` operations to a sender, and with them its TMA stores, whose tiles
/// reach that through a channel. The consumers then go on while a put completes and is signalled.
void assign_sender(ir::Kernel& kernel, const Plan& plan);

/// Makes the producer wait where its loads depend on what the consumers did earlier in the block.
/// Runs before `schedule_blocks`, whose loop would make every block seem to depend on the last.
void order_producer(ir::Kernel& kernel, Remarks& remarks);

/// Where some pipelined loads stand before the wait for the previous kernel and some after it,
/// gives the latter to the sender's warp. The former then fill all their stages meanwhile.
void split_producer(ir::Kernel& kernel, const Plan& plan);

/// Decides how CTAs find the grid's blocks, and wraps the body in that loop. Also gives
/// loops that wait their way out of a dead world.
ir::Schedule schedule_blocks(ir::Kernel& kernel, const Plan& plan);

/// Where the blocks of a row share one operand and those of a column the other, has CTAs take them
/// in a swizzled order, for L2 reuse.
void swizzle_blocks(ir::Kernel& kernel);

/// Gives a short kernel a second body, with no paths for vectors that an array's edge cuts, and
/// runs that where the extents allow.
void version_by_extents(ir::Kernel& kernel);

/// Warp specialisation: gives each role its share of the body. A producer runs the copies into
/// channels and the waits that guard them, and the consumers the rest. Each role computes the
/// scalars that it needs, or else they are sent to it.
void split_roles(ir::Kernel& kernel);

/// A producer whose loads all stand before the wait for the previous kernel does not wait.
void let_producer_run_ahead(ir::Kernel& kernel);

/// Gives each role its threads, its named barrier and its registers.
void allocate_warps(ir::Kernel& kernel, const Plan& plan);

/// Gives each TMA operation on a view, a peer's copy or a list's item a tensor map of its own,
/// which the role rewrites whenever the array changes.
void switch_maps(ir::Kernel& kernel);

/// For a static schedule: joins the CTAs in clusters of two, whose producers read the tiles that
/// they have in common only once. Returns whether it did.
bool form_clusters(ir::Kernel& kernel, const Plan& plan);

/// Moves through shared memory whatever crosses threads: layout conversions, reductions across
/// warps, and results that only one of several copies has.
void lower_exchanges(ir::Kernel& kernel, const Plan& plan);

/// Places buffers and channels, and gives the channels the stages that fit. Returns the bytes used,
/// which exceed the target's if even the fewest stages do not fit.
int plan_shared_memory(ir::Kernel& kernel, const Plan& plan);

/// A block is one logical thread, so puts a barrier between accesses that different threads may
/// make to one place, before a release and after an acquire.
void insert_barriers(ir::Kernel& kernel);

}  // namespace tilewire::cuda
