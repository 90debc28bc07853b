#pragma once

#include <optional>

#include "ir/builder/operations.h"
#include "tilewire/tile.h"

namespace tilewire::api {

using ir::build::Operand;
using ir::build::Operands;

/// The kernel that the calling thread's C++ function is building.
class Trace {
 public:
  using Held = std::shared_ptr<const Operand>;  // null in a variable that has no value

  /// The inside of a branch or a loop. It notes the outer variables that are assigned meanwhile.
  class Scope {
   public:
    struct Assignment {
      Variable* variable;
      Held before;
    };

    Scope();
    Scope(const Scope&) = delete;
    ~Scope();

    std::vector<Assignment> assignments;

   private:
    friend Variable;

    std::uint64_t birth_;
  };

  Trace(std::string name, ir::Hints hints, int n_pes);
  Trace(const Trace&) = delete;
  ~Trace();

  /// The builder, placed at `line`. Throws if this thread is building no kernel.
  static ir::build::Builder& at(Line line);

  /// Whether a loop that is built now is built once more, to see that its body repeats itself.
  static bool& checks_loops();

  static const Held& held_by(const Variable& variable) { return variable.operand_; }
  /// Throws if it has no value.
  static const Operand& operand_of(const Variable& variable);
  /// Unlike an assignment, no scope hears of this.
  static void restore(Variable& variable, Held held) { variable.operand_ = std::move(held); }

  template <class T = Tile>
  static T wrap(Operand operand) {
    T variable;
    variable.operand_ = std::make_shared<const Operand>(std::move(operand));
    return variable;
  }

  ir::build::Builder builder;

 private:
  friend Variable;

  Trace* const outer_;
  std::vector<Scope*> scopes_;
  bool checks_loops_ = true;
};

inline const Operand& operand_of(const Variable& variable) { return Trace::operand_of(variable); }
inline const Operand& operand_of(const TileLike& value) { return Trace::operand_of(value.tile); }
inline const Operand& operand_of(const Tile& tile) { return Trace::operand_of(tile); }
Operands operands_of(const Index& index);

/// Builds one operation at `line`, from the builder and `arguments`, and wraps its result.
template <class T = Tile, class Operation, class... Arguments>
T apply(Line line, Operation operation, const Arguments&... arguments) {
  ir::build::Builder& builder = Trace::at(line);
  const auto unwrap = []<class Argument>(const Argument& argument) -> decltype(auto) {
    if constexpr (std::is_base_of_v<Variable, Argument> || std::is_same_v<Argument, TileLike>) {
      return operand_of(argument);
    } else if constexpr (std::is_same_v<Argument, Index>) {
      return operands_of(argument);
    } else {
      return argument;
    }
  };
  if constexpr (std::is_void_v<T>) {
    operation(builder, unwrap(arguments)...);
  } else {
    return Trace::wrap<T>(operation(builder, unwrap(arguments)...));
  }
}

}  // namespace tilewire::api
