#pragma once

#include <algorithm>
#include <vector>

#include "cuda/target/architecture.h"
#include "ir/ir.h"
#include "passes/flow.h"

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

/// Whether `op`, of the kernel's own region, holds the launch's transfers and no work of a block.
inline bool holds_transfers(const ir::Op& op) {
  return op.attrs.flag(ir::Attr::transfers) ||
         (op.code == ir::OpCode::role && op.attrs.get<ir::Role>(ir::Attr::role) == ir::Role::dma);
}

inline bool is_product(const ir::Op& op) { return unit_of(op.code) != nullptr; }

/// Its result is in flight until a wait.
inline bool is_async_product(const ir::Op& op) {
  return is_product(op) && unit_of(op.code)->asynchronous;
}

inline bool fills_channel(const ir::Op& op) {
  return op.code == ir::OpCode::tma_load || op.code == ir::OpCode::async_copy ||
         op.code == ir::OpCode::async_gather;
}

/// Such an operation stands at the top of the kernel, outside every role and loop.
inline bool declares_channel(const ir::Op& op) {
  return op.results.size() == 1 && op.result()->type.kind == ir::Type::Kind::channel;
}

/// Its result has the operand's elements, in another order or more than once.
inline bool moves_elements(const ir::Op& op) {
  return op.code == ir::OpCode::permute || op.code == ir::OpCode::broadcast;
}

/// Its result has each of the operand's elements once.
inline bool relabels(const ir::Op& op) {
  return (moves_elements(op) || op.code == ir::OpCode::reshape) &&
         op.result()->type.size() == op.operands[0]->type.size();
}

template <class Test>
bool contains_if(const ir::Region& region, Test test) {
  bool found = false;
  ir::walk(region, [&](const ir::Op& op) { found = found || test(op); });
  return found;
}

inline bool contains(const ir::Region& region, ir::OpCode code) {
  return contains_if(region, [&](const ir::Op& op) { return op.code == code; });
}

inline bool holds_async_product(const ir::Op& op) {
  return std::ranges::any_of(
      op.regions, [](const auto& region) { return contains_if(*region, is_async_product); });
}

/// Whether a load gives the same before `op` as after it, and is as safe to make.
inline bool loads_may_pass(ir::Op& op) {
  const auto orders = [](const ir::Op& inner) {
    return inner.has(ir::kWrites) || inner.has(ir::kWaits) || acquires(inner) ||
           inner.code == ir::OpCode::assert_;
  };
  return !orders(op) && !passes::leaves_early(op) &&
         std::ranges::none_of(op.regions,
                              [&](const auto& region) { return contains_if(*region, orders); });
}

/// In a world that spans a network: whether the code calls NVSHMEM.
inline bool uses_network(const ir::Region& region) {
  return contains_if(region, [](const ir::Op& op) {
    return op.attrs.flag(ir::Attr::network) || op.has(ir::kCollective);
  });
}

/// In the order of `ir::Role`, which is that of their threads.
inline std::vector<ir::Op*> roles_of(const ir::Kernel& kernel) {
  std::vector<ir::Op*> roles;
  for (const auto& op : kernel.body->ops) {
    if (op->code == ir::OpCode::role) roles.push_back(op.get());
  }
  std::ranges::sort(roles, {}, [](const ir::Op* role) { return role->attrs.get(ir::Attr::role); });
  return roles;
}

/// Whether a producer copies with all of its threads, by `cp.async`.
inline bool copies_by_thread(const ir::Region& region) {
  return contains(region, ir::OpCode::async_copy) || contains(region, ir::OpCode::async_gather);
}

}  // namespace tilewire::cuda
