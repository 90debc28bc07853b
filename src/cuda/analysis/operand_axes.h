#pragma once

#include <cstddef>
#include <optional>

#include "ir/ir.h"

/// How a cut through a tile goes on through the operations that compute it.
namespace tilewire::cuda {

using Axis = int;
inline constexpr Axis kWhole = -1;

/// The tile in whose axes a cut through `op` is named: its result, or else what it stores.
const ir::Value* subject_of(const ir::Op& op);

/// The axis along which operand `i` is halved where `op` is halved along `axis`, or `kWhole`. None
/// if `op` cannot be halved there.
std::optional<Axis> operand_axis(const ir::Op& op, std::size_t i, Axis axis);

/// A tile that is only a load's, reordered or reinterpreted.
struct LoadedTile {
  ir::Op* load;
  Axis axis;  // the load's
};

/// The plain load that gives `tile`, with the whole of its `axis` along one of the array's.
std::optional<LoadedTile> loaded_along(const ir::Value* tile, Axis axis);

/// Loads only one of so many equal parts of such a tile.
ir::Value* load_part(ir::Cursor& at, const ir::Value* tile, Axis axis, int parts, int part);

}  // namespace tilewire::cuda
