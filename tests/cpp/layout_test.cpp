#include "ir/layout.h"

#include <gtest/gtest.h>

namespace tilewire::ir {
namespace {

TEST(LinearMap, EvaluatesByXor) {
  EXPECT_EQ(evaluate({1, 16}, 3), 17U);
  EXPECT_EQ(evaluate({1, 3}, 3), 2U);
}

TEST(LinearMap, PreimageInvertsASwizzle) {
  const LinearMap swizzle{1, 2, 4, 8 ^ 1, 16 ^ 2, 32 ^ 4};
  for (std::uint32_t input = 0; input < 64; ++input) {
    EXPECT_EQ(preimage(swizzle, evaluate(swizzle, input)), input);
  }
  EXPECT_EQ(preimage(swizzle, 64), std::nullopt);
}

TEST(Layout, DroppingAnAxisMergesRegistersAndCopiesThreads) {
  const Layout tile{{1, 16}, {2, 4, 8}};
  const Layout rows = tile.through({0, 0, 0, 1, 2});
  EXPECT_EQ(rows, (Layout{{2}, {0, 0, 1}}));
  EXPECT_EQ(rows.copy_bits(), 3U);
}

}  // namespace
}  // namespace tilewire::ir
