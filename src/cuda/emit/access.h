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

/// What a load gives outside its array.
std::string padding(const ir::Op& load);

/// An access's coordinates, one for each axis of its array.
inline std::string origin(const Emitter& out, const ir::Op& access) {
  const auto first = access.operands.begin() + 1;
  return out.list(ir::Values(first, first + access.operands[0]->type.rank));
}

}  // namespace tilewire::cuda
