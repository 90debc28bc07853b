#pragma once

#include <string>

#include "cuda/emit/emitter.h"

/// What the accesses to arrays have in common.
namespace tilewire::cuda {

/// The template arguments that give an access its order and scope.
inline std::string ordering(const Emitter& out, const ir::Op& access) {
  return format("Order::{}, {}", choice(access, ir::Attr::order),
                out.scope(access.attrs.get<ir::Scope>(ir::Attr::scope)));
}

/// The member of `device::Reduction` by which `op` combines the copies of several PEs.
inline std::string reduction(const ir::Op& op) {
  switch (op.attrs.get<ir::Combine>(ir::Attr::combine)) {
    case ir::Combine::add: return "Reduction::sum";
    case ir::Combine::mul: return "Reduction::prod";
    case ir::Combine::min: return "Reduction::min";
    case ir::Combine::max: return "Reduction::max";
    default: return format("Reduction::bit_{}", choice(op, ir::Attr::combine));
  }
}

/// The type of the `Window` through which `access` reaches a tile of `shape`.
inline std::string window_type(const Emitter& out, const ir::Op& access, const ir::Shape& shape) {
  const ir::Type& array = access.operands[0]->type;
  const std::uint32_t straddling = out.alignment.off_grid_axes(access, shape);
  return format("Window<{}, {}, {}{}>", type_name(array.dtype), array.rank,
                type_name(array.index_dtype), straddling != 0 ? format(", {}", straddling) : "");
}

/// What a load gives outside its array.
std::string padding(const ir::Op& load);

/// An access's coordinates, one for each axis of its array.
inline std::string origin(const Emitter& out, const ir::Op& access) {
  const auto first = access.operands.begin() + 1;
  return out.list(ir::Values(first, first + access.operands[0]->type.rank));
}

}  // namespace tilewire::cuda
