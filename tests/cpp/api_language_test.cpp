// Kernels written with the public API, on the CPU.

#include "cpu_harness.h"
#include "tilewire/tilewire.h"

namespace tilewire {
namespace {

using cpu::error_of;
using cpu::is_error;
using testing::ElementsAre;
using testing::HasSubstr;
using Ints = std::vector<std::int32_t>;

/// What `function` makes of the run-time scalar `x`.
int evaluate(const std::function<Tile(Tile)>& function, int x) {
  Ints out(1);
  Kernel("k", [&](Array array, Tile given) {
    store(array, {0}, function(given).astype(DType::int32));
  }).launch(nullptr, 1, {out, x});
  return out[0];
}

TEST(Language, AddsVectorsWithAPartialTile) {
  const Kernel add("add", [](Array a, Array b, Array c, Tile scale, int tile) {
    store(c, {bid(0)}, load(a, {bid(0)}, {tile}) * scale + load(b, {bid(0)}, {tile}));
  });
  const std::vector<float> a{1, 2, 3, 4, 5}, b{10, 20, 30, 40, 50};
  std::vector<float> c(5);
  add.launch(nullptr, 2, {a, b, c, 0.5F, 4});
  EXPECT_THAT(c, ElementsAre(10.5, 21, 31.5, 42, 52.5));
}

TEST(Language, OperatorsMeanWhatTheySay) {
  EXPECT_EQ(evaluate([](Tile x) { return (x + 3) * 2 - 1; }, 4), 13);
  EXPECT_EQ(evaluate([](Tile x) { return x / 2; }, -7), -4);
  EXPECT_EQ(evaluate([](Tile x) { return x % 4; }, -7), 1);
  EXPECT_EQ(evaluate([](Tile x) { return x / 2.0 * 10; }, 7), 35);
  EXPECT_EQ(evaluate([](Tile x) { return truediv(x, 2) * 10; }, 7), 35);
  EXPECT_EQ(evaluate([](Tile x) { return ((x << 4 | 3) & ~Tile(1)) ^ (x >> 1); }, 6), 97);
  EXPECT_EQ(evaluate([](Tile x) { return -x + cdiv(x, 4) + abs(x - 20); }, 9), 5);
  EXPECT_EQ(evaluate([](Tile x) { return where((!(x > 3)) | (x == 9), 1, 2); }, 4), 2);
  EXPECT_EQ(
      evaluate([](Tile x) { return where((x <= 4) & (x >= 4) & (x != 5) & (x < 5), 1, 2); }, 4), 1);
  EXPECT_EQ(evaluate([](Tile x) { return maximum(x, 3) * 10 + minimum(x, 3); }, 5), 53);
  EXPECT_EQ(evaluate([](Tile x) { return sqrt(x * 1.0) + exp2(log2(x * 1.0)) + pow(x, 2); }, 4),
            22);
}

TEST(Language, ShapesAndReduces) {
  const auto table = [](const Tile& x) { return (arange(8) * x).reshape({2, -1}); };
  EXPECT_EQ(evaluate([&](Tile x) { return sum(table(x)); }, 2), 56);
  EXPECT_EQ(evaluate([&](Tile x) { return min(max(table(x), 1)); }, 2), 6);
  EXPECT_EQ(evaluate([&](Tile x) { return argmin(table(x).transpose()); }, -1), 7);
  EXPECT_EQ(evaluate(
                [&](Tile x) {
                  return sum(extract(cumsum(table(x), 1), {1, 1}, {1, 2}));
                },
                1),
            37);
  EXPECT_EQ(
      evaluate([&](Tile x) { return prod(cat(full({2}, x, DType::int32), arange(2) + 1, 0)); }, 3),
      18);
  EXPECT_EQ(
      evaluate([&](Tile x) { return sum(matmul(table(x) * 1.0, table(x).transpose() * 1.0)); }, 1),
      216);
}

TEST(Language, ABranchMergesWhatItAssigns) {
  const auto sign_times_ten = [](Tile x) {
    Tile sign = 0, scale;
    branch(
        x > 0, [&] { sign = 1, scale = 10; },
        [&] {
          scale = 5;
          branch(x < 0, [&] { sign = x / -x, scale *= 2; });
        });
    return sign * scale;
  };
  EXPECT_EQ(evaluate(sign_times_ten, 7), 10);
  EXPECT_EQ(evaluate(sign_times_ten, 0), 0);
  EXPECT_EQ(evaluate(sign_times_ten, -7), -10);
}

TEST(Language, ALoopCarriesWhatItAssigns) {
  const auto fibonacci = [](Tile n) {
    Tile a = 0, b = 1;
    for_range(n, [&](Tile) {
      const Tile next = a + b;
      a = b;
      b = next;
    });
    return a;
  };
  EXPECT_EQ(evaluate(fibonacci, 10), 55);
  EXPECT_EQ(evaluate(fibonacci, 0), 0);

  const auto nested = [](Tile n) {
    const Tile start = n;  // NOLINT(performance-unnecessary-copy-initialization)
    Tile total = start;    // shares its value with a variable that the loop only reads
    for_range(1, n, 2, [&](Tile i) { for_range(i, [&](Tile) { total += start; }); });
    return total;
  };
  EXPECT_EQ(evaluate(nested, 6), 6 + (1 + 3 + 5) * 6);
}

TEST(Language, ALoopCarriesWhatOnlyALaterIterationAssigns) {
  const auto late = [](Tile n) {
    Tile is_first = true, count = 0;
    for_range(n, [&](Tile) {
      branch(
          is_first, [&] { is_first = false; }, [&] { count += 1; });
    });
    return count;
  };
  EXPECT_EQ(evaluate(late, 5), 4);
}

TEST(Language, AWhileLoopEndsOnItsCondition) {
  const auto collatz = [](Tile x) {
    Tile steps = 0;
    while_loop([&] { return x != 1; },
               [&] { x = where(x % 2 == 0, x / 2, 3 * x + 1), steps += 1; });
    return steps;
  };
  EXPECT_EQ(evaluate(collatz, 27), 111);
  EXPECT_EQ(evaluate(collatz, 1), 0);
}

TEST(Language, TakesListsViewsAndConstants) {
  const Kernel kernel("k", [](ArrayList parts, LongArray out, DType via, double shift,
                              bool negates) {
    for_range(parts.size(), [&](Tile i) {
      const Tile row =
          gather(parts[i], {arange(4)}, {.padding_value = 9}).astype(via).astype(DType::int32);
      atomic(Atomic::add, out, {i, arange(4)}, (negates ? -row : row) + static_cast<int>(shift));
    });
  });
  Ints first{1, 2, 300}, second{4}, out(8);
  const std::vector<ArrayRef> parts{first, second};
  kernel.launch(nullptr, 1, {parts, ArrayRef(out, {4, 2}).transposed(), DType::uint8, 100.0, true});
  EXPECT_THAT(out, ElementsAre(99, 96, 98, 91, 56, 91, 91, 91));
}

TEST(Language, CompilesOnceForEachKindOfLaunch) {
  int traces = 0;
  const Kernel kernel("k", [&](Array x, Tile value, int) { ++traces, store(x, {0}, value); });
  Ints x(3), longer(50);
  kernel.launch(nullptr, 1, {x, 1, 1});
  kernel.launch(nullptr, 1, {longer, 2, 1});
  EXPECT_EQ(traces, 1);
  kernel.launch(nullptr, 1, {x, 3, 2});
  EXPECT_EQ(traces, 2);
  EXPECT_EQ(x[0] * 10 + longer[0], 32);
}

std::string at_line(int line) { return std::string(__FILE__) + ":" + std::to_string(line) + ": "; }

TEST(Language, AnErrorCarriesTheLine) {
  const auto error_in = [](const std::function<Tile(Tile)>& function) {
    return error_of([&] { evaluate(function, 1); });
  };
  const int first = __LINE__;
  const auto mismatches = [](Tile) { return arange(4) + arange(8); };
  const auto changes_type = [](Tile x) {
    branch(x > 0, [&] { x = arange(4); });
    return x;
  };
  EXPECT_THAT(error_in(mismatches), is_error(ErrorKind::type, at_line(first + 1)));
  EXPECT_THAT(error_in(changes_type),
              is_error(ErrorKind::type, at_line(first + 3) + "A variable holds"));
  const auto sometimes_unset = [](Tile x) {
    Tile y;
    for_range(x, [&](Tile i) { y = i; });
    return y + 1;
  };
  EXPECT_THAT(error_in(sometimes_unset), is_error(ErrorKind::type, "has one only on some paths"));
  EXPECT_THAT(error_of([] { bid(0); }), is_error(ErrorKind::type, "only inside the function"));
}

TEST(Language, ABadLaunchNamesTheArgument) {
  const Kernel kernel("k", [](Array x, std::int8_t n) { store(x, {0}, n); }, {.names = {"x", "n"}});
  Ints x(1);
  const Ints fixed(1);
  const auto error_for = [&](Grid grid, const std::vector<Argument>& arguments) {
    return error_of([&] { kernel.launch(nullptr, grid, arguments); });
  };
  EXPECT_THAT(error_for(1, {x}),
              is_error(ErrorKind::argument_type, "k() takes 2 arguments, not 1"));
  EXPECT_THAT(error_for(1, {3, 3}),
              is_error(ErrorKind::argument_type, "\"x\" of k(): it must be an array"));
  EXPECT_THAT(error_for(1, {x, 0.5}),
              is_error(ErrorKind::argument_type, "\"n\" of k(): it must be an integer"));
  EXPECT_THAT(error_for(1, {x, 300}), is_error(ErrorKind::argument_overflow, "300"));
  EXPECT_THAT(error_for(1, {fixed, 1}), is_error(ErrorKind::argument_value, "read-only"));
  EXPECT_THAT(error_for({1, -1}, {x, 1}),
              is_error(ErrorKind::argument_value, "Axis 1 of the grid"));
  EXPECT_THAT(error_of([&] {
                ArrayRef(x, {2, 2});
              }),
              is_error(ErrorKind::argument_value, "(2, 2)"));
}

TEST(Language, ALoopThatCountsInACppVariableIsRefused) {
  const auto sum = [](auto make_counter) {
    return [=](Tile n) {
      Tile total = 0;
      for_range(2, [&](Tile) {
        auto counter = make_counter();
        for_range(n, [&](Tile) { total = total + (counter = counter + 1); });
      });
      return total;
    };
  };
  EXPECT_EQ(evaluate(sum([] { return Tile(0); }), 3), 12);
  EXPECT_THAT(error_of([&] { evaluate(sum([] { return 0; }), 3); }),
              is_error(ErrorKind::type, "changes a C++ variable"));
}

TEST(Language, ALoopThatChoosesByACppVariableIsRefused) {
  const auto ping_pong = [](Tile n) {
    const std::array<Tile, 2> terms{n + 1, n + 2};
    Tile total = n;
    int current = 0;
    for_range(n, [&](Tile) { total = total + terms.at(current ^= 1); });
    return total;
  };
  const auto peeled = [](Tile n) {
    Tile total = n;
    bool is_first = true;
    for_range(n, [&](Tile) { total = std::exchange(is_first, false) ? total * 2 : total + 1; });
    return total;
  };
  EXPECT_THAT(error_of([&] { evaluate(ping_pong, 3); }), is_error(ErrorKind::type, "C++ variable"));
  EXPECT_THAT(error_of([&] { evaluate(peeled, 3); }), is_error(ErrorKind::type, "C++ variable"));
}

TEST(Language, InspectShowsTheCodeForAnArchitectureWithoutALaunch) {
  const Kernel kernel("square", [](Array a, Array c) {
    Tile total = zeros({128, 128}, DType::float32);
    for_range(cdiv(a.shape(1), 64), [&](Tile k) {
      total = mma(load(a, {0, k}, {128, 64}), load(a, {k, 0}, {64, 128}), total);
    });
    store(c, {0, 0}, total);
  });
  std::vector<std::uint16_t> halves(128 * 128);
  std::vector<float> out(128 * 128, 7);
  const ArrayRef a(halves.data(), DType::float16, {128, 128}), c(out, {128, 128});

  Inspection hopper;
  const auto error = error_of([&] { hopper = kernel.inspect({a, c}); });
  if (testing::Value(error, is_error(ErrorKind::runtime, "NVRTC was not found")))
    GTEST_SKIP() << error->what();
  ASSERT_EQ(error, std::nullopt);
  EXPECT_THAT(hopper.ir, HasSubstr("kernel square"));
  EXPECT_THAT(hopper.source, HasSubstr("__global__"));
  EXPECT_THAT(hopper.ptx, HasSubstr("wgmma.mma_async"));
  EXPECT_GT(hopper.registers, 0);
  EXPECT_EQ(hopper.spilled_bytes, 0);
  EXPECT_GE(hopper.shared_bytes, 2 * 128 * 64 * 2);  // a tile of each operand
  EXPECT_THAT(hopper.remarks, testing::IsEmpty());

  EXPECT_THAT(kernel.inspect({a, c}, "sm_80").ptx,
              testing::AllOf(HasSubstr(".target sm_80"), testing::Not(HasSubstr("wgmma"))));
  const ArrayRef misaligned = a.slice(1, 1, 128);
  EXPECT_THAT(kernel.inspect({misaligned, c}).remarks, testing::Contains(HasSubstr(__FILE__ ":")));
  EXPECT_THAT(out, testing::Each(7));
}

}  // namespace
}  // namespace tilewire
