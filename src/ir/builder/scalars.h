#pragma once

#include <functional>
#include <utility>

#include "ir/builder/operations.h"

/// Index arithmetic and control flow in C++'s own notation, for operations that build a lot of it.
namespace tilewire::ir::build {

/// An integer or boolean scalar of the kernel under construction. Division rounds down.
class Scalar {
 public:
  Scalar(Builder& builder, Operand operand) : builder_(&builder), operand_(std::move(operand)) {}
  /// A literal, which must meet a scalar that is none.
  Scalar(std::int64_t number) : operand_(Operand::loose_integer(number)) {}

  operator const Operand&() const { return operand_; }

  friend Scalar operator+(const Scalar& x, const Scalar& y) { return x.apply(OpCode::add, y); }
  friend Scalar operator-(const Scalar& x, const Scalar& y) { return x.apply(OpCode::sub, y); }
  friend Scalar operator*(const Scalar& x, const Scalar& y) { return x.apply(OpCode::mul, y); }
  friend Scalar operator/(const Scalar& x, const Scalar& y) { return x.apply(OpCode::floordiv, y); }
  friend Scalar operator%(const Scalar& x, const Scalar& y) { return x.apply(OpCode::mod, y); }
  friend Scalar operator&(const Scalar& x, const Scalar& y) { return x.apply(OpCode::bit_and, y); }
  friend Scalar operator|(const Scalar& x, const Scalar& y) { return x.apply(OpCode::bit_or, y); }
  friend Scalar cdiv(const Scalar& x, const Scalar& y) { return x.apply(OpCode::ceildiv, y); }
  friend Scalar min(const Scalar& x, const Scalar& y) { return x.apply(OpCode::min, y); }
  friend Scalar max(const Scalar& x, const Scalar& y) { return x.apply(OpCode::max, y); }
  friend Scalar operator<(const Scalar& x, const Scalar& y) { return x.test(Compare::lt, y); }
  friend Scalar operator<=(const Scalar& x, const Scalar& y) { return x.test(Compare::le, y); }
  friend Scalar operator==(const Scalar& x, const Scalar& y) { return x.test(Compare::eq, y); }
  friend Scalar operator!=(const Scalar& x, const Scalar& y) { return x.test(Compare::ne, y); }
  friend Scalar select(const Scalar& condition, const Scalar& x, const Scalar& y) {
    return {*condition.builder_, where(*condition.builder_, condition, x, y)};
  }

 private:
  [[nodiscard]] Builder& builder_with(const Scalar& other) const {
    return builder_ != nullptr ? *builder_ : *other.builder_;
  }
  [[nodiscard]] Scalar apply(OpCode code, const Scalar& other) const {
    Builder& builder = builder_with(other);
    return {builder, binary(builder, code, operand_, other)};
  }
  [[nodiscard]] Scalar test(Compare how, const Scalar& other) const {
    Builder& builder = builder_with(other);
    return {builder, compare(builder, how, operand_, other)};
  }

  Builder* builder_ = nullptr;
  Operand operand_;
};

/// Builds `for i in range(start, stop)`, in which `body` gives the next of the `carried` values,
/// and leaves their last in `carried`.
inline Op& for_range(Builder& builder, const Scalar& start, const Scalar& stop, Operands& carried,
                     const std::function<Operands(const Scalar&, const Operands&)>& body) {
  const Operands bounds = range_bounds(builder, start, stop, Operand::loose_integer(1));
  Op& loop = builder.begin_for(bounds[0], bounds[1], bounds[2]);
  Operands inside;
  for (Operand& value : carried) {
    inside.push_back(builder.carry(loop, value));
    value = builder.add_result(loop, value);
  }
  builder.move_to(loop.region());
  const Operands next = body({builder, builder.operand_for(loop.region().argument(0))}, inside);
  builder.move_to(*loop.parent);
  builder.terminate(loop.region(), OpCode::continue_, {next.begin(), next.end()});
  return loop;
}

inline Op& for_range(Builder& builder, const Scalar& start, const Scalar& stop,
                     const std::function<void(const Scalar&)>& body) {
  Operands nothing;
  return for_range(builder, start, stop, nothing, [&](const Scalar& i, const Operands&) {
    body(i);
    return Operands{};
  });
}

}  // namespace tilewire::ir::build
