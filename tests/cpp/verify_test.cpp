#include "ir/verify.h"

#include <gmock/gmock.h>

#include <random>

#include "refusal.h"

namespace tilewire::ir {
namespace {

using ::testing::HasSubstr;

constexpr std::string_view kValues = R"(tilewire-ir 1
kernel k(%a: array<float32, 1>, %words: array<int32, 1>, %all: list<int8, 1>) {
%i: int32 = undefined
%long: int64 = undefined
%p: bool_ = undefined
%f: float32 = undefined
%ints: int32[4] = undefined
%mask: bool_[4] = undefined
%v: float32[4] = undefined
%m: float32[4x8] = undefined
%square: float32[8x8] = undefined
%tiny: float8_e5m2[4] = undefined
)";

std::string verdict(const std::string& body) {
  return refusal(std::string(kValues) + body + "\nyield\n}");
}

/// Valid code, and the one change that breaks a rule.
struct Case {
  std::string valid;
  std::string before;
  std::string after;
};

void expect_each_change_refused(std::initializer_list<Case> cases) {
  for (const Case& one : cases) {
    EXPECT_EQ(verdict(one.valid), "accepted") << one.valid;
    std::string broken = one.valid;
    broken.replace(broken.find(one.before), one.before.size(), one.after);
    EXPECT_THAT(verdict(broken), HasSubstr("invalid IR")) << broken;
  }
}

TEST(Verify, Types) {
  expect_each_change_refused({
      {"%r: int32[4] = iota", "4", "3"},
      {"%r: array<int8, 1, int64> = undefined", "int64", "int16"},
      {"%r: int32[4]<registers=(1) threads=(2, 0)> = iota", "2, 0", "2, 1"},
      {"%r: int32[4]<registers=(1) threads=(2, 0)> = iota", "2, 0", "0"},
      {"%r: float32 = constant value=1.0", "1.0", "1"},
  });
  EXPECT_THAT(refusal("tilewire-ir 1\nkernel k(%t: int32[2]) {\nyield\n}"),
              HasSubstr("a parameter must be"));
}

TEST(Verify, GpuOperations) {
  const std::string buffer = "%s: shared float32[4]<offsets=(4, 8)> = shared_alloc bytes=8\n";
  const std::string channel =
      "%channel: channel = channel from=producer to=consumer arrivals=1 bytes=16\n";
  const std::string stage =
      channel + "%s: shared float32[4]<offsets=(4, 8)> = producer_acquire %channel\n";
  const std::string watch = "%w: uint64 = clock\n%u: uint64 = undefined\n";
  expect_each_change_refused({
      {"%r: float32[4] = convert_layout %v", "[4]", "[8]"},
      {buffer, "bytes=8", "bytes=12"},
      {buffer + "shared_store %s, %v part=1", "part=1", "part=2"},
      {buffer + "shared_store %s, %v", "%v", "%ints"},
      {buffer + "%r: float32[4] = shared_load %s, %v part=1", ", %v", ""},
      {buffer + "tma_store %a, %i, %s", "%a", "%words"},
      {buffer + "store_wait %s", "wait %s", "wait %v"},
      {stage, "bytes=16", "bytes=8"},
      {stage + "tma_load %a, %i, %s, %channel", "%s, %channel", "%s"},
      {stage + "tma_load %a, %i, %s, %channel", "%s, %channel", "%s, %channel load_bit=1"},
      {stage + "async_copy %a, %i, %s, %channel", "%i", "%long"},
      {stage + "async_gather %a, %ints, %mask, %s, %channel", "%mask", "%ints"},
      {channel + "consumer_release %channel", "channel from=producer to=consumer arrivals=1",
       "copier"},
      {channel + "send %channel, %v", "%v", "%a"},
      {"%r: float32[4x8] = scalar_mma %m, %square, %m", "%m, %square", "%square, %m"},
      {"%r: float32[4x8] = wgmma_wait %m, %square", "%m, %square", "%square, %m"},
      {watch + "%r: bool_ = give_up %w", "up %w", "up %u"},
      {"role role=consumer {\nyield\n}", " role=consumer", ""},
      {channel + "role role=consumer {\nconsumer_release %channel\nyield\n}", "role=consumer",
       "role=producer"},
      {channel, "to=consumer", "to=producer"},
      {"copy %a, %i, %a, %i shape=(4)", "(4)", "(3)"},
      {"enter_block %i", "%i", "%long"},
  });
}

TEST(Verify, ElementwiseOperations) {
  expect_each_change_refused({
      {"%r: float32[4] = add %v, %v", "%v,", "%f,"},
      {"%r: float32[4] = add %v, %v", "%v,", ""},
      {"%r: int32[4] = and %ints, %ints", "and", "div"},
      {"%r: float8_e5m2[4] = select %mask, %tiny, %tiny", "select %mask,", "add"},
      {"%r: bool_[4] = compare %v, %v", "bool_", "int32"},
      {"%r: int32[4] = bitcast %v", "int32", "int64"},
      {"%r: int8[4] = convert %v", "[4]", "[2]"},
      {"%r: int32 = assume %i divisor=8", "8", "-8"},
      {"%r: int32 = block_id axis=2", "axis=2", "axis=3"},
  });
}

TEST(Verify, Shapes) {
  expect_each_change_refused({
      {"%r: float32[32] = reshape %m", "[32]", "[16]"},
      {"%r: float32[4] = broadcast %v", "[4]", "[8]"},
      {"%r: float32[8x4] = permute %m axes=(1, 0)", "1, 0", "1, 1"},
      {"%r: float32[4x16] = cat %m, %m axis=1", "axis=1", "axis=-1"},
      {"%r: float32[2] = extract %v, %i", "[2]", "[8]"},
      {"%r: float32[4] = insert %v, %i, %v", "%i", "%long"},
      {"%r: uint8[16] = repack %v", "16", "8"},
      {"%r: float32[4x8] = mma %m, %square, %m", "%square", "%m"},
  });
}

TEST(Verify, Memory) {
  expect_each_change_refused({
      {"%r: float32[4] = load %a, %i", "%i", "%long"},
      {"%r: float32[4] = load %a, %i", "[4]", "[4x4]"},
      {"store %a, %i, %v", "%v", "%ints"},
      {"%r: float32[4] = gather %a, %ints, %mask, %v", "%mask", "%p"},
      {"%r: float32[4] = atomic %a, %ints, %mask, %v combine=add", "=add", "=max"},
      {"%r: int32 = extent %a axis=0", "axis=0", "axis=1"},
      {"%r: array<int8, 1> = list_item %all, %i", "%all", "%a"},
      {"signal %words, %i, %i combine=set", "set", "min"},
      {"%r: int32 = wait %words, %i, %i", "%words", "%a"},
  });
}

TEST(Verify, Regions) {
  const std::string branch =
      "%r: int32 = if %p {\n%t: int32 = neg %i\nyield %t\n} else {\nyield %i\n}";
  const std::string loop =
      "%r: float32 = for %i, %i, %i, %f (%k: int32, %c: float32) {\ncontinue %c\n}";
  const std::string sum =
      "%r: float32 = reduce %v (%x: float32, %y: float32) {\n%s: float32 = add %x, %y\nyield %s\n}";
  expect_each_change_refused({
      {branch, "%p", "%i"},
      {branch, "yield %i", "yield %f"},
      {branch, "yield %i", "yield %t"},
      {branch, "yield %i", ""},
      {branch, "yield %i", "yield %i\nyield %i"},
      {branch, "yield %i", "break %i"},
      {branch, " else {\nyield %i\n}", ""},
      {loop, "continue", "yield"},
      {loop, "continue %c", "break %k"},
      {loop, "%k: int32", "%k: int64"},
      {loop, "\n}", "\n}\nprint %k"},
      {sum, "add %x, %y", "add %x, %y\nprint %x"},
      {sum, "yield %s", "yield %v"},
  });
}

TEST(Verify, BlamesTheOperationsLine) {
  Kernel kernel;
  const Location line = std::make_shared<Frame>(Frame{.line = 7});
  Cursor::at_end(*kernel.body, line).add(OpCode::yield, {}, {}, {{Attr::axis, 1}});
  try {
    verify(kernel);
    FAIL() << "yield has no attributes";
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), ErrorKind::internal);
    EXPECT_EQ(error.location(), line);
  }
}

// Under the sanitisers this shows that no rule reads an operand, result or region that is missing.
TEST(Verify, SurvivesAnyOperationWithAnySignature) {
  const Kernel values = parse(std::string(kValues) + "yield\n}");
  std::mt19937 random(3);
  int refused = 0;
  int accepted = 0;
  for (const OpInfo& about : op_table()) {
    Kernel kernel = clone(values);
    Values pool;
    for (const auto& argument : kernel.body->arguments) pool.push_back(argument.get());
    for (const Op* op : all_ops(*kernel.body)) {
      if (!op->results.empty()) pool.push_back(op->result());
    }
    for (int trial = 0; trial < 100; ++trial) {
      Op& op = Cursor::before(kernel.body->terminator()).add(about.code);
      for (auto n = random() % 5; n > 0; --n) op.operands.push_back(pool[random() % pool.size()]);
      for (auto n = random() % 3; n > 0; --n) op.add_result(pool[random() % pool.size()]->type);
      while (random() % 4 == 0) Cursor::at_end(op.add_region()).add(OpCode::yield);
      try {
        verify(kernel);
        ++accepted;
      } catch (const Error&) {
        ++refused;
      }
      op.erase();
    }
  }
  EXPECT_GT(accepted, 0);
  EXPECT_GT(refused, accepted);
}

}  // namespace
}  // namespace tilewire::ir
