#pragma once

#include <cstddef>
#include <limits>
#include <optional>
#include <string>

#include "cuda/compile.h"
#include "ir/ir.h"
#include "passes/alignment.h"

/// Where a tile's elements lie in shared memory, and when an asynchronous copy can put them there.
namespace tilewire::cuda {

/// Swizzle patterns repeat after this many bytes, and act on the real address.
inline constexpr int kSwizzleAlignment = 1024;

/// A tile as TMA writes it and the tensor cores read it: boxes whose rows are at most 128 bytes
/// along the contiguous axis, with the 16-byte pieces of each row permuted by the row's number, so
/// that a column of eight rows covers all the banks.
struct Boxes {
  /// Rows are halved if that brings a box within `most_bytes`.
  Boxes(const ir::Type& tile, std::size_t contiguous_axis,
        int most_bytes = std::numeric_limits<int>::max());

  ir::Shape box;
  int row_bytes;
  int box_bytes;
  ir::LinearMap starts;   // from a box's number to its first element
  ir::LinearMap offsets;  // from an element to its byte
};

/// The offsets for passing a tile from one layout to another: both sides move the widest vectors
/// that they share, and neither meets a bank twice.
ir::LinearMap exchange_offsets(const ir::Layout& writer, const ir::Layout& reader,
                               int element_bytes);

/// Why a load or store cannot move in whole 16-byte pieces of boxes; none if it can.
std::optional<std::string> obstacle_to_boxes(const ir::Op& access,
                                             const passes::Alignment& alignment);

/// The same for any tile that is contiguous along `axis`.
std::optional<std::string> obstacle_to_boxes(const ir::Type& tile, std::size_t axis);

/// Why TMA cannot, or should not, make an access that has no `obstacle_to_boxes`; none if it can.
std::optional<std::string> obstacle_to_tma(const ir::Op& access, const passes::Alignment& alignment,
                                           const Target& target);

/// The bits of a buffer's element number, in the order of their offsets.
ir::LinearMap bits_by_offset(const ir::Type& buffer);

int tile_bytes(const ir::Type& type);

/// The byte offsets of a channel stage's buffers, given `producer_acquire` or `consumer_wait`, then
/// its size.
std::vector<int> stage_offsets(const ir::Op& op);

}  // namespace tilewire::cuda
