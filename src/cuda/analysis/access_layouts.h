#pragma once

#include <cstddef>
#include <optional>

#include "ir/ir.h"
#include "passes/alignment.h"

/// Register layouts as global memory sees them.
namespace tilewire::cuda {

/// A tile of one element has no layout: every thread holds it, in a plain variable.
inline bool needs_layout(const ir::Type& type) { return type.is_tile() && type.size() > 1; }

/// Each thread takes up to `vector` neighbours along `fastest` (the last axis if there is none),
/// and neighbouring threads take the neighbouring vectors.
ir::Layout blocked_layout(const ir::Shape& shape, std::optional<std::size_t> fastest, int vector,
                          int thread_bits);

/// The same, where neighbours are those that differ in the bits `fastest`, lowest first.
ir::Layout blocked_layout(std::int64_t size, const ir::LinearMap& fastest, int vector,
                          int thread_bits);

/// The layout of a copy into shared memory, whose vectors cannot be shorter than 16 bytes. A small
/// tile leaves threads with copies, and so with nothing to do.
ir::Layout copying_layout(const ir::Type& tile, const ir::LinearMap& fastest, int thread_bits);

/// The layout in which a load or store makes the fewest memory transactions.
ir::Layout coalesced_layout(const ir::Op& access, const passes::Alignment& alignment,
                            int thread_bits);

/// For each of `elements`, the register bit that holds it, or 0 if none does.
ir::LinearMap holders(const ir::Layout& layout, const ir::LinearMap& elements);

/// The register bits, as entries, that hold the first of the bits `along`; for at most `longest`
/// elements.
ir::LinearMap vector_registers(const ir::Layout& layout, const ir::LinearMap& along, int longest);

/// How many neighbours along the bits `along` lie in one thread and the lanes beside it.
int contiguous_run(const ir::Layout& layout, const ir::LinearMap& along);

}  // namespace tilewire::cuda
