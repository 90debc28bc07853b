#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "ir/argument.h"
#include "ir/ir.h"

namespace tilewire::runtime {

/// What the host can tell of a kernel's scalars in one launch by one PE. It follows the arithmetic
/// by which programs name their peers, and serves forecasts only: it ignores overflow.
class LaunchValues {
 public:
  LaunchValues(const ir::Kernel& kernel, std::span<const ir::Argument> arguments,
               const ir::Team& everyone, int pe)
      : kernel_(kernel), arguments_(arguments), everyone_(everyone), pe_(pe) {}

  /// Of an integer or a boolean; nothing if it depends on memory, the block or a loop.
  [[nodiscard]] std::optional<std::int64_t> integer(const ir::Value* value) const {
    return evaluate(value, kDeepest);
  }

  /// Whether `op` lies in a branch that is not taken.
  [[nodiscard]] bool skips(const ir::Op& op) const;

  /// The team that `op` is given, or else the world.
  [[nodiscard]] const ir::Team& team_of(const ir::Op& op) const;

 private:
  /// Bounds the time that a launch spends on a long chain of arithmetic.
  static constexpr int kDeepest = 8;

  [[nodiscard]] std::optional<std::int64_t> evaluate(const ir::Value* value, int depth) const;
  [[nodiscard]] const ir::Argument& argument(const ir::Value* parameter) const;

  const ir::Kernel& kernel_;
  std::span<const ir::Argument> arguments_;
  const ir::Team& everyone_;
  int pe_;
};

}  // namespace tilewire::runtime
