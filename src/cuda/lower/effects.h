#pragma once

#include "ir/ir.h"

/// What an operation orders, for the passes that let work run ahead or on other threads.
namespace tilewire::cuda {

/// A wait on a flag, which one thread makes for its block.
inline bool awaits_flag(const ir::Op& op) {
  return op.code == ir::OpCode::wait || op.code == ir::OpCode::wait_any;
}

inline bool is_fence(const ir::Op& op) {
  return op.code == ir::OpCode::fence || op.code == ir::OpCode::quiet;
}

/// The block's later accesses come after it.
inline bool acquires(const ir::Op& op) {
  const auto order = op.attrs.get<ir::Order>(ir::Attr::order);
  return order == ir::Order::acquire || order == ir::Order::acq_rel || awaits_flag(op) ||
         is_fence(op) || op.code == ir::OpCode::test || op.code == ir::OpCode::await_arrivals ||
         op.code == ir::OpCode::await_previous_grid;
}

/// The block's earlier accesses come before it.
inline bool releases(const ir::Op& op) {
  const auto order = op.attrs.get<ir::Order>(ir::Attr::order);
  return order == ir::Order::release || order == ir::Order::acq_rel || is_fence(op) ||
         op.code == ir::OpCode::signal || op.code == ir::OpCode::arrive;
}

/// Anything but a tile of several elements.
inline bool is_single(const ir::Value* value) {
  return !value->type.is_tile() || value->type.size() == 1;
}

inline bool touches_array(const ir::Op& op) { return op.has(ir::kReads) || op.has(ir::kWrites); }

inline bool is_product(const ir::Op& op) {
  return op.code == ir::OpCode::wgmma || op.code == ir::OpCode::warp_mma ||
         op.code == ir::OpCode::scalar_mma;
}

inline bool fills_ring(const ir::Op& op) {
  return op.code == ir::OpCode::tma_load || op.code == ir::OpCode::async_copy ||
         op.code == ir::OpCode::async_gather;
}

inline bool contains(const ir::Region& region, ir::OpCode code) {
  bool found = false;
  ir::walk(region, [&](const ir::Op& op) { found = found || op.code == code; });
  return found;
}

/// In a world that spans a network: whether the code calls NVSHMEM.
inline bool uses_network(const ir::Region& region) {
  bool found = false;
  ir::walk(region, [&](const ir::Op& op) {
    found = found || op.attrs.flag(ir::Attr::network) || op.has(ir::kCollective);
  });
  return found;
}

/// Whether a producer copies with all of its threads, by `cp.async`.
inline bool copies_by_thread(const ir::Region& region) {
  return contains(region, ir::OpCode::async_copy) || contains(region, ir::OpCode::async_gather);
}

}  // namespace tilewire::cuda
