#pragma once

#include "ir/ir.h"

namespace tilewire::cuda {

/// A channel for one `send` at a time. `lower_exchanges` widens it if that sends a whole tile.
inline ir::Value* add_channel(ir::Kernel& kernel, ir::Role from, ir::Role to,
                              const Location& location) {
  using ir::Attr;
  return ir::Cursor::at_start(*kernel.body, location)
      .value(ir::OpCode::channel, {}, ir::Type::channel(),
             {{Attr::from, from}, {Attr::to, to}, {Attr::bytes, 8}, {Attr::arrivals, 1}});
}

}  // namespace tilewire::cuda
