#pragma once

#include <unordered_set>

#include "cpu/code.h"
#include "ir/ir.h"

/// A tile that is only loaded to be stored can go straight from one array to the other.
namespace tilewire::cpu {

/// Those loads. Only pure operations lie between each and its store.
std::unordered_set<const ir::Op*> find_copying_loads(const ir::Kernel& kernel);

/// Takes the array and the indices of the load, and then those of its store. It copies the tile and
/// jumps, or goes on to the two where it cannot.
Step direct_copy_step(const ir::Op& load, const ir::Op& store);

}  // namespace tilewire::cpu
