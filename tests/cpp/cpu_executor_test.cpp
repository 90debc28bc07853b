#include "cpu/compile/lower.h"
#include "cpu_harness.h"
#include "support/format.h"

namespace tilewire::cpu {
namespace {

using testing::Each;
using testing::ElementsAre;

TEST(CpuExecutor, CarriedValuesChangeAllAtOnce) {
  const Program program(kernel_of(R"((%out: array<int32, 1>, %n: int32) {
    %0: int32 = constant value=0
    %1: int32 = constant value=1
    %x: int32[1] = constant value=0
    %y: int32[1] = constant value=1
    %a: int32[1], %b: int32[1] = for %0, %n, %1, %x, %y (%i: int32, %p: int32[1], %q: int32[1]) {
      %sum: int32[1] = add %p, %q
      continue %q, %sum
    }
    %c: int32[1], %d: int32[1] = for %0, %n, %1, %a, %b (%j: int32, %r: int32[1], %s: int32[1]) {
      continue %s, %r
    }
    %both: int32[2] = cat %c, %d
    store %out, %0, %both
    yield
  })"));
  Ints out(2);
  launch(program, {out.argument(), scalar(9)});
  EXPECT_THAT(out.values, ElementsAre(55, 34));
  launch(program, {out.argument(), scalar(0)});
  EXPECT_THAT(out.values, ElementsAre(0, 1));
}

TEST(CpuExecutor, ACounterNeverWraps) {
  const Program program(kernel_of(R"((%out: array<int32, 1>, %start: int32, %step: int32) {
    %0: int32 = constant value=0
    %stop: int32 = constant value=2147483647
    %none: int32[1] = constant value=0
    %one: int32[1] = constant value=1
    %count: int32[1] = for %start, %stop, %step, %none (%i: int32, %n: int32[1]) {
      %more: int32[1] = add %n, %one
      continue %more
    }
    store %out, %0, %count
    yield
  })"));
  const auto iterations = [&](std::int32_t start, std::int32_t step) {
    Ints out(1);
    launch(program, {out.argument(), scalar(start), scalar(step)});
    return out.values[0];
  };
  EXPECT_EQ(iterations(INT32_MAX - 5, 4), 2);
  EXPECT_EQ(iterations(INT32_MIN, INT32_MAX), 3);
  EXPECT_EQ(iterations(INT32_MAX, 0), 0);
  EXPECT_EQ(iterations(0, -1), 0);
}

TEST(CpuExecutor, AChainOfOperationsReusesOneTile) {
  std::string text =
      "(%x: array<float32, 1>) {\n%0: int32 = constant value=0\n%t0: float32[4096] = load %x, %0\n";
  for (int i = 0; i < 100; ++i) text += format("%t{}: float32[4096] = exp %t{}\n", i + 1, i);
  EXPECT_LT(lower(kernel_of(text + "store %x, %0, %t100\nyield\n}")).frame_bytes, 17000);
}

TEST(CpuExecutor, AnAccumulatorIsNotCopied) {
  const Code code = lower(kernel_of(R"((%x: array<float32, 2>, %n: int32) {
    %0: int32 = constant value=0
    %1: int32 = constant value=1
    %zeros: float32[256x256] = constant value=0.0
    %total: float32[256x256] = for %0, %n, %1, %zeros (%k: int32, %acc: float32[256x256]) {
      %a: float32[256x8] = load %x, %0, %k
      %b: float32[8x256] = load %x, %k, %0
      %sum: float32[256x256] = mma %a, %b, %acc
      continue %sum
    }
    store %x, %0, %0, %total
    yield
  })"));
  EXPECT_LT(code.frame_bytes, 300 * 1024);
}

TEST(CpuExecutor, UncheckedAccessesStayInsideTheArray) {
  const Program program(kernel_of(R"((%x: array<int32, 1>, %at: int32) {
    %sevens: int32[8] = constant value=7
    store %x, %at, %sevens unchecked
    %offsets: int32[8] = iota
    %one: int32[1] = reshape %at
    %all: int32[8] = broadcast %one
    %indices: int32[8] = add %offsets, %all
    %true: bool_[8] = constant value=1
    scatter %x, %indices, %true, %sevens unchecked
    %old: int32[8] = atomic %x, %indices, %true, %sevens combine=add unchecked order=relaxed scope=device
    %far: int32 = constant value=1000
    %view: array<int32, 1> = slice %x, %at, %far
    %four: int32 = constant value=4
    store %view, %four, %sevens unchecked
    yield
  })"));
  for (const std::int32_t at : {INT32_MIN, -8, -6, 0, 2, 4, 1000, INT32_MAX - 7}) {
    Ints memory(36);
    ir::Argument middle = memory.argument();
    memory.extent = 4;
    middle.array.data = &memory.values[16];
    launch(program, {middle, scalar(at)});
    for (std::int64_t i = -16; i < 20; ++i) {
      const bool written = i >= 0 && i < 4 && i >= at && i - 8 < at;
      EXPECT_EQ(memory.values[16 + i], written ? 14 : 0) << "element " << i << " from " << at;
    }
  }
}

TEST(CpuExecutor, AListIndexOutOfRangeNamesItsLine) {
  const Program program(kernel_of(R"((%arrays: list<int32, 1>, %i: int32) {
    %0: int32 = constant value=0
    %item: array<int32, 1> = list_item %arrays, %i @7
    %ones: int32[4] = constant value=1
    store %item, %0, %ones
    yield
  })"));
  Ints item(3);
  const ir::ArrayArgument array = item.argument().array;
  const ir::Argument list{.list = {&array, 1}};
  launch(program, {list, scalar(0)});
  EXPECT_THAT(item.values, Each(1));
  for (const int index : {-1, 1}) {
    EXPECT_THAT(error_of([&] {
                  launch(program, {list, scalar(index)});
                }),
                is_error(ErrorKind::runtime,
                         format("k.py:7: index {} is outside the list 'arrays'", index)));
  }
}

TEST(CpuExecutor, AFormatThatDoesNotSuitItsValuesIsRefused) {
  for (const char* pattern : {"%s", "%n", "%*d", "%f", "%d %d", "%"}) {
    const std::string text = format("(%x: int32) {{\nprint %x text=\"{}\"\nyield\n}}", pattern);
    EXPECT_THROW(Program{kernel_of(text)}, Error) << pattern;
  }
}

}  // namespace
}  // namespace tilewire::cpu
