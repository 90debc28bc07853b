#pragma once

#include <string_view>
#include <vector>

#include "ir/ir.h"

namespace tilewire::ir {

/// The words in which the typing rules are written. Each throws the verifier's error for its
/// operation unless that has what it asks for.
class SignatureCheck {
 public:
  explicit SignatureCheck(const Op& op)
      : op_(op), in_(types_of(op.operands)), out_(types_of(op.results)) {}

  // The rules that both tables name.
  void nullary() { signature({}, {}); }
  void meeting() { in_team({}, {}); }

 protected:
  using Types = std::vector<Type>;
  using DTypeTest = bool (*)(DType);

  /// Layouts are the CUDA back end's affair; the rules hold with or without them.
  template <class Range>
  static Types types_of(const Range& values) {
    Types types;
    for (const auto& value : values) types.emplace_back(value->type).layout.reset();
    return types;
  }

  static Types append(Types types, std::size_t count, const Type& type);

  void expect(bool condition, std::string_view what) const;
  void signature(const Types& operands, const Types& results, std::size_t regions = 0) const;
  /// The same, with or without a team as the last operand.
  void in_team(Types operands, const Types& results) const;
  void region(std::size_t i, const Types& arguments, OpCode end) const;
  /// (a, b, acc) -> acc, where `tiles` are the operands' dtypes and shapes.
  void product(const Types& tiles) const;

  const Type& operand(std::size_t i, Type::Kind kind) const;
  Type tile(std::size_t i, DTypeTest allowed = nullptr) const;
  const Type& array(std::size_t i = 0) const { return operand(i, Type::Kind::array); }
  Type index() const { return Type::scalar(array().index_dtype); }
  /// The array that is operand `i`, and an index scalar for each of its axes.
  Types element(std::size_t i = 0) const;
  /// The array, an integer tile for each of its axes, and a mask of their shape.
  Types indexed() const;
  /// A tile like `type`, as the array holds it.
  Type window(const Type& type) const;
  Type result() const;
  Type result_tile() const;
  std::size_t axis(std::size_t rank) const;

  inline static const Type kInt = Type::scalar(DType::int32);

  const Op& op_;
  Types in_;
  Types out_;
};

}  // namespace tilewire::ir
