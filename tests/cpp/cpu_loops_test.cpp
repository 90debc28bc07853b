#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <vector>

#include "cpu/simd/loops.h"
#include "support/float_formats.h"
#include "tilewire/error.h"

namespace tilewire::cpu {
namespace {

using ir::OpCode;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

const VectorLoops& loops_limited_to(const char* name) {
  struct Setting {
    explicit Setting(const char* value) { setenv("TILEWIRE_CPU_VECTORS", value, 1); }
    ~Setting() { unsetenv("TILEWIRE_CPU_VECTORS"); }
  } setting(name);
  return vector_loops();
}

/// Floats of every exponent, on and beside the ties of every narrower format.
std::vector<float> many_floats() {
  std::vector<float> values;
  for (std::uint32_t high = 0; high < 1U << 16; ++high) {
    const std::uint32_t tie = 0x1000U << (high % 4);
    for (const std::uint32_t low :
         {0U, tie, high % 3 == 0 ? 0xffffU : tie + 1, high * 40503 % 65536}) {
      values.push_back(std::bit_cast<float>(high << 16 | low));
    }
  }
  return values;
}

class CpuLoops : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    loops_ = &loops_limited_to(GetParam());
    if (loops_->name != GetParam()) GTEST_SKIP() << "this processor lacks " << GetParam();
  }

  /// Runs on enough copies to fill any vector, and alone.
  template <class R, class T>
  R apply(Loop loop, T x, T y = {}) {
    const std::vector<T> xs(128, x);
    const std::vector<T> ys(128, y);
    std::vector<R> out(129);
    loop(out.data(), xs.data(), ys.data(), nullptr, 128);
    loop(&out[128], &x, &y, nullptr, 1);
    // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): the bits must be the same.
    EXPECT_EQ(std::memcmp(out.data(), &out[128], sizeof(R)), 0);
    return out[0];
  }

  template <class T>
  T apply(Operation operation, T x, T y) {
    return apply<T, T>(elementwise_loop(*loops_, operation), x, y);
  }

  const VectorLoops* loops_ = nullptr;
};

TEST_P(CpuLoops, NarrowFloatsMatchTheExactConversion) {
  const std::vector<float> values = many_floats();
  for (const DType dtype : {DType::float16, DType::bfloat16, DType::tfloat32, DType::float8_e4m3fn,
                            DType::float8_e5m2}) {
    const int width = byte_width(dtype);
    std::vector<char> codes(values.size() * width);
    std::vector<float> back(values.size());
    loops_->conversion(DType::float32, dtype)(codes.data(), values.data(), nullptr, nullptr,
                                              values.size());
    loops_->conversion(dtype, DType::float32)(back.data(), codes.data(), nullptr, nullptr,
                                              values.size());
    for (std::size_t i = 0; i < values.size(); ++i) {
      std::uint64_t code = 0;
      std::memcpy(&code, &codes[i * width], width);
      const bool right = std::isnan(values[i]) ? std::isnan(back[i])
                                               : code == encode_float(values[i], dtype) &&
                                                     back[i] == decode_float(code, dtype);
      ASSERT_TRUE(right) << name(dtype) << " of " << std::hexfloat << values[i];
    }
  }
}

TEST_P(CpuLoops, TranscendentalsAreWithinThreeUnits) {
  const std::vector<float> values = many_floats();
  const std::pair<OpCode, double (*)(double)> functions[] = {{OpCode::exp, std::exp},
                                                             {OpCode::exp2, std::exp2},
                                                             {OpCode::log, std::log},
                                                             {OpCode::log2, std::log2},
                                                             {OpCode::tanh, std::tanh}};
  for (const auto& [code, function] : functions) {
    std::vector<float> out(values.size());
    loops_->elementwise({code, DType::float32})(out.data(), values.data(), nullptr, nullptr,
                                                out.size());
    for (std::size_t i = 0; i < values.size(); ++i) {
      const double exact = function(values[i]);
      const float nearest = std::fabs(static_cast<float>(exact));
      const bool right =
          std::isnan(exact) ? std::isnan(out[i])
          : std::isinf(nearest)
              ? out[i] == static_cast<float>(exact)
              : std::fabs(out[i] - exact) <= 3.0 * (std::nextafter(nearest, kInfinity) - nearest);
      ASSERT_TRUE(right) << ir::info(code).name << " of " << values[i] << " gave " << out[i];
    }
  }
}

TEST_P(CpuLoops, FloatsSaturateIntoIntegers) {
  const auto to = [&](DType dtype) { return loops_->conversion(DType::float32, dtype); };
  EXPECT_EQ(apply<std::int32_t>(to(DType::int32), -2.9F), -2);
  EXPECT_EQ(apply<std::int32_t>(to(DType::int32), 0x1p31F), INT32_MAX);
  EXPECT_EQ(apply<std::int32_t>(to(DType::int32), -kInfinity), INT32_MIN);
  EXPECT_EQ(apply<std::int32_t>(to(DType::int32), kNan), 0);
  EXPECT_EQ(apply<std::uint32_t>(to(DType::uint32), -5.0F), 0);
  EXPECT_EQ(apply<std::uint32_t>(to(DType::uint32), 0x1p31F), 1U << 31);
  EXPECT_EQ(apply<std::uint64_t>(to(DType::uint64), 1e30F), UINT64_MAX);
  EXPECT_EQ(apply<std::int8_t>(to(DType::int8), 300.0F), 44);
}

TEST_P(CpuLoops, ExtremesKnowNanAndBothZeros) {
  for (const OpCode code : {OpCode::min, OpCode::max}) {
    const Operation skipping{code, DType::float32};
    const Operation propagating{.code = code, .dtype = DType::float32, .propagate_nan = true};
    EXPECT_EQ(apply(skipping, kNan, 2.0F), 2);
    EXPECT_EQ(apply(skipping, 2.0F, kNan), 2);
    EXPECT_TRUE(std::isnan(apply(propagating, kNan, 2.0F)));
    EXPECT_TRUE(std::isnan(apply(propagating, 2.0F, kNan)));
    EXPECT_EQ(std::signbit(apply(skipping, 0.0F, -0.0F)), code == OpCode::min);
    EXPECT_EQ(std::signbit(apply(skipping, -0.0F, 0.0F)), code == OpCode::min);
  }
}

TEST_P(CpuLoops, DivisionRoundsAsPythonAndNeverTraps) {
  EXPECT_EQ(apply({OpCode::floordiv, DType::int32}, -7, 2), -4);
  EXPECT_EQ(apply({OpCode::ceildiv, DType::int32}, -7, 2), -3);
  EXPECT_EQ(apply({OpCode::ceildiv, DType::int32}, -7, -2), 4);
  EXPECT_EQ(apply({OpCode::mod, DType::int32}, 7, -2), -1);
  EXPECT_EQ(apply({OpCode::mod, DType::float32}, -7.5F, 2.0F), 0.5F);
  EXPECT_EQ(apply({OpCode::floordiv, DType::int32}, INT32_MIN, -1), INT32_MIN);
  EXPECT_EQ(apply({OpCode::mod, DType::int32}, INT32_MIN, -1), 0);
  EXPECT_EQ(apply({OpCode::floordiv, DType::int32}, 1, 0), 0);
}

TEST_P(CpuLoops, RowsFold) {
  for (std::size_t length = kShortestUsefulRun; length <= 2048; length *= 2) {
    std::vector<float> rows(2 * length);
    std::vector<float> scratch(length / 2);
    for (std::size_t i = 0; i < rows.size(); ++i) rows[i] = static_cast<float>(i * 7 % rows.size());
    for (const OpCode code : {OpCode::add, OpCode::min, OpCode::max}) {
      float expected = rows[length];
      for (std::size_t i = length + 1; i < 2 * length; ++i) {
        expected = code == OpCode::add   ? expected + rows[i]
                   : code == OpCode::min ? std::min(expected, rows[i])
                                         : std::max(expected, rows[i]);
      }
      float out[2];
      loops_->fold({code, DType::float32})(out, rows.data(), scratch.data(), 2, length);
      EXPECT_EQ(out[1], expected) << ir::info(code).name << " of " << length;
    }
  }
}

template <class T>
void check_product(MatrixLoop loop, std::size_t m, std::size_t n, std::size_t k) {
  const auto small_numbers = [](std::size_t count, int seed) {
    std::vector<T> values(count);
    for (std::size_t i = 0; i < count; ++i) values[i] = static_cast<T>(i * seed % 13) - 6;
    return values;
  };
  const std::vector<T> a = small_numbers(m * k, 3);
  const std::vector<T> b = small_numbers(k * n, 5);
  std::vector<T> sums = small_numbers(m * n, 7);
  std::vector<T> expected = sums;
  for (std::size_t i = 0; i < m * n * k; ++i) {
    expected[i / k] += a[i / k / n * k + i % k] * b[i % k * n + i / k % n];
  }
  loop(sums.data(), a.data(), b.data(), sums.data(), m, n, k);
  EXPECT_EQ(sums, expected) << m << " x " << n << " x " << k;
}

TEST_P(CpuLoops, MatricesOfEverySizeMultiply) {
  for (const std::size_t m : {1, 2, 8, 16, 32}) {
    for (const std::size_t n : {1, 4, 16, 64}) {
      for (const std::size_t k : {1, 8, 256}) {
        check_product<float>(loops_->matrix(DType::float32), m, n, k);
        check_product<double>(loops_->matrix(DType::float64), m, n, k);
        check_product<std::int32_t>(loops_->matrix(DType::int32), m, n, k);
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Widths, CpuLoops, testing::Values("baseline", "avx2", "avx512"),
                         [](const auto& width) { return width.param; });

TEST(CpuVectors, AnUnknownSettingIsRefused) { EXPECT_THROW(loops_limited_to("sse9"), Error); }

}  // namespace
}  // namespace tilewire::cpu
