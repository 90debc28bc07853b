#pragma once

#include "ir/signature_check.h"

namespace tilewire::ir {

/// One method for each rule that gpu_ops.def names.
class GpuRules : public SignatureCheck {
 public:
  using SignatureCheck::SignatureCheck;

  void relayout();
  void shared_alloc();
  void shared_view();
  void shared_store();
  void shared_load();
  void unit_product();
  void wgmma_wait();
  void channel();
  void mbarriers();
  void channel_stage();
  void tma_load();
  void async_copy();
  void async_gather();
  void channel_step();
  void send();
  void receive();
  void sync_cluster_peer();
  void common_loads();
  void await_cluster_peer();
  void tma_store();
  void store_wait();
  void map_switch();
  void bulk_copy();
  void copy_array();
  void role();
  void next_block();
  void next_transfer();
  void enter_block();
  void clock();
  void give_up();
  void observe();

 private:
  const Type& shared(std::size_t i) const { return operand(i, Type::Kind::shared); }
  /// Operand `i`, which must be the result of that operation.
  const Type& made_by(std::size_t i, OpCode maker) const;
  /// The first operand: a channel which, once roles are split, has this role at the end in use.
  const Type& at_its_end() const;
  /// `operands`, then the buffer that holds the array's tile.
  Types with_buffer(const Types& operands) const;
  /// `operands`, then the next operand if `maker` gives it.
  Types with_optional(const Types& operands, OpCode maker) const;
  void expect_same_elements(const Type& a, const Type& b) const;
  void expect_part_in(const Value& buffer) const;
};

}  // namespace tilewire::ir
