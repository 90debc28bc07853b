// Arguments that overlap, through the public API.

#include "runtime/aliasing.h"

#include "cpu_harness.h"
#include "tilewire/tilewire.h"

namespace tilewire {
namespace {

using cpu::error_of;
using cpu::is_error;
using testing::HasSubstr;
using testing::Not;

/// The CUDA C++ for a launch with `arguments`; nothing without NVRTC.
std::optional<std::string> source_for(const Kernel& kernel,
                                      const std::vector<Argument>& arguments) {
  std::optional<std::string> source;
  const auto error = error_of([&] { source = kernel.inspect(arguments, "sm_80").source; });
  EXPECT_TRUE(!error || testing::Value(error, is_error(ErrorKind::runtime, "NVRTC was not found")));
  return source;
}

TEST(Aliasing, ATracedKernelIsCompiledForTheOverlap) {
  const Kernel copy("copy", [](Array x, Array y) { store(y, {0}, load(x, {0}, {1024})); });
  std::vector<float> memory(2048);
  const ArrayRef whole(memory, {2048});
  const ArrayRef x = whole.slice(0, 0, 1024);
  const auto apart = source_for(copy, {x, whole.slice(0, 1024, 2048)});
  if (!apart) GTEST_SKIP() << "needs NVRTC";
  EXPECT_THAT(*apart, Not(HasSubstr("sync_threads")));
  EXPECT_THAT(source_for(copy, {x, whole.slice(0, 16, 1040)}),
              testing::Optional(HasSubstr("sync_threads")));
}

TEST(Aliasing, AnExportedKernelIsCompiledAnewForAnOverlapThatItDoesNotCover) {
  const Kernel kernel = Kernel::load(STORED_FILES "/kernels-1.tw", "scale_rows");
  std::vector<float> memory(16);
  const auto at = [&](int first) { return ArrayRef(&memory[first], DType::float32, {2, 3}); };
  const auto shifted = source_for(kernel, {at(0), at(4), 2.0});
  if (!shifted) GTEST_SKIP() << "needs NVRTC";
  EXPECT_THAT(kernel.inspect({at(0), at(4), 2.0}).ir, HasSubstr("alias_group=1,"));
  EXPECT_THAT(kernel.inspect({at(0), at(8), 2.0}).ir, Not(HasSubstr("alias_group")));
}

TEST(Aliasing, CodeServesNoMoreOverlapThanItWasCompiledFor) {
  using runtime::covers;
  const ir::Aliasing first_two{{1}, {1}, {}};
  const ir::Aliasing in_place{{1, true}, {1, true}, {}};
  EXPECT_TRUE(covers(first_two, {}));
  EXPECT_TRUE(covers(first_two, in_place));
  EXPECT_TRUE(covers({{1}, {1}, {1}}, first_two));
  EXPECT_FALSE(covers({}, in_place));
  EXPECT_FALSE(covers(in_place, first_two));
  EXPECT_FALSE(covers(first_two, {{}, {1}, {1}}));
  EXPECT_FALSE(covers({{1}, {2}, {2}}, first_two));
}

}  // namespace
}  // namespace tilewire
