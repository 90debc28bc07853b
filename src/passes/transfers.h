#pragma once

#include "ir/ir.h"

/// What a launch does for its channels, beside the work of its blocks.
namespace tilewire::passes {

/// Joins all loops of `transfers` into one at the kernel's start, whose iterations are theirs in
/// order. Throws if one depends on its block. Returns that loop, or null if there was none.
ir::Op* join_transfers(ir::Kernel& kernel);

/// Repeats inside `loop` all that it takes from outside but the parameters, so that it can move.
void make_self_contained(ir::Op& loop);

/// Has block 0 make the transfers, and nothing else if the grid is empty.
void give_to_first_block(ir::Op& transfers);

/// Moves each `speculative` operation out of the loops in which its inputs do not change.
void hoist_speculative(ir::Region& body);

}  // namespace tilewire::passes
