#include <gtest/gtest.h>

#include <algorithm>

#include "ir/builder/operations.h"

namespace tilewire::ir::build {
namespace {

auto count(const Kernel& kernel, OpCode code) {
  return std::ranges::count(all_ops(*kernel.body), code, &Op::code);
}

TEST(Builder, TileIndicesBecomeElementOffsetsInArrayOrder) {
  Builder builder("kernel", {});
  const Operand array = builder.add_parameter(Type::array(DType::float32, 2), "array");
  const Operand tile = load(builder, array, {.shape = {4, 16}, .order = Axes{1, 0}},
                            {Operand::loose_integer(3), Operand::loose_integer(5)});

  EXPECT_EQ(tile.shape(), (Shape{4, 16}));
  const Op& loaded = *tile.value->op->operands[0]->op;
  EXPECT_EQ(loaded.result()->type.shape, (Shape{16, 4}));
  EXPECT_EQ(loaded.operands[1]->op->attrs.get(Attr::value), 5 * 16);
  EXPECT_EQ(loaded.operands[2]->op->attrs.get(Attr::value), 3 * 4);
}

TEST(Builder, ConstantsFoldWithoutEmitting) {
  Builder builder("kernel", {});
  const Operand sum = binary(builder, OpCode::add, Operand::strict(DType::int8, Integer{100}),
                             Operand::loose_integer(-56));

  EXPECT_EQ(sum.dtype(), DType::int8);
  EXPECT_TRUE(sum.integer() == 44);
  EXPECT_EQ(builder.finish().body->ops.size(), 1U);
}

TEST(Builder, AnEarlyExitBecomesABranch) {
  Builder builder("kernel", {});
  Op& branch = builder.begin_if(grid_query(builder, OpCode::block_id, 0));
  builder.terminate(branch.region(1), OpCode::yield, {});
  print(builder, "late\n", {});
  Op& loop = builder.enclose_in_loop(nullptr);
  builder.terminate(branch.region(0), OpCode::break_, {});
  builder.terminate(loop.region(), OpCode::break_, {});
  const Kernel kernel = builder.finish();

  EXPECT_EQ(count(kernel, OpCode::loop), 0);
  EXPECT_EQ(branch.region(1).ops.front()->code, OpCode::print);
}

TEST(Builder, AValueCannotLeaveItsBranch) {
  Builder builder("kernel", {});
  Op& branch = builder.begin_if(grid_query(builder, OpCode::block_id, 0));
  builder.move_to(branch.region(0));
  const Operand inside = grid_query(builder, OpCode::block_id, 1);
  builder.move_to(*branch.parent);

  EXPECT_FALSE(builder.can_see(inside));
  EXPECT_THROW(unary(builder, OpCode::neg, inside), Error);
}

}  // namespace
}  // namespace tilewire::ir::build
