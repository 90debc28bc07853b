#pragma once

#include <gmock/gmock.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "cpu/program.h"
#include "ir/text.h"

namespace tilewire::cpu {

/// The kernel `k` of this text. Operations marked `@7` are on line 7 of k.py.
inline ir::Kernel kernel_of(const std::string& text) {
  return ir::parse("tilewire-ir 1\nkernel k" + text + "\n@7 = \"k.py\" 7:0-7:1 in k\n");
}

/// A 1-D array of int32.
struct Ints {
  explicit Ints(std::size_t size, std::int32_t value = 0)
      : values(size, value), extent(std::ssize(values)) {}

  ir::Argument argument(const ir::Symmetric* symmetric = nullptr) {
    return {.array = {values.data(), {&extent, 1}, {&stride, 1}, symmetric}};
  }

  std::vector<std::int32_t> values;
  std::int64_t extent;
  std::int64_t stride = 1;
};

inline ir::Argument scalar(std::int32_t value) {
  return {.scalar = static_cast<std::uint32_t>(value)};
}

inline void launch(const Program& program, const std::vector<ir::Argument>& arguments,
                   std::int32_t blocks = 1, const LaunchOptions& options = {}) {
  program.launch(arguments, {blocks, 1, 1}, options);
}

inline std::optional<Error> error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error;
  }
  return std::nullopt;
}

inline auto is_error(ErrorKind kind, const std::string& part) {
  return testing::Optional(
      testing::AllOf(testing::Property(&Error::kind, kind),
                     testing::Property(&Error::what, testing::HasSubstr(part))));
}

}  // namespace tilewire::cpu

namespace tilewire {
// NOLINTNEXTLINE(readability-identifier-naming): GoogleTest looks for this name.
inline void PrintTo(const Error& error, std::ostream* out) { *out << error.what(); }
}  // namespace tilewire
