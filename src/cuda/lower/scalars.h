#pragma once

#include "ir/ir.h"

/// The scalar arithmetic that passes add.
namespace tilewire::cuda {

inline ir::Value* is_below(ir::Cursor& at, ir::Value* x, ir::Value* y) {
  return at.value(ir::OpCode::compare, {x, y}, ir::Type::scalar(DType::bool_),
                  {{ir::Attr::compare, ir::Compare::lt}});
}

}  // namespace tilewire::cuda
