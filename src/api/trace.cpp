#include "api/trace.h"

#include <algorithm>
#include <utility>

#include "support/format.h"

namespace tilewire {
namespace {

thread_local api::Trace* current_trace = nullptr;
thread_local std::uint64_t scopes_begun = 0;

}  // namespace

Variable::Variable() : birth_(scopes_begun) {}
Variable::Variable(const Variable& other) : operand_(other.operand_), birth_(scopes_begun) {}

Variable& Variable::operator=(const Variable& other) {
  if (this == &other) return *this;
  if (current_trace != nullptr) {
    for (api::Trace::Scope* scope : current_trace->scopes_) {
      const bool is_noted = std::ranges::count(scope->assignments, this,
                                               &api::Trace::Scope::Assignment::variable) > 0;
      if (birth_ < scope->birth_ && !is_noted) scope->assignments.push_back({this, operand_});
    }
  }
  operand_ = other.operand_;
  return *this;
}

Variable::~Variable() {
  if (current_trace == nullptr) return;
  for (api::Trace::Scope* scope : current_trace->scopes_) {
    for (auto& assignment : scope->assignments) {
      if (assignment.variable == this) assignment.variable = nullptr;
    }
  }
}

Variable Variable::literal(DType kind, std::uint64_t integer, double real) {
  using api::Operand;
  const ir::build::Integer number = is_signed_integer(kind)
                                        ? ir::build::Integer{static_cast<std::int64_t>(integer)}
                                        : ir::build::Integer{integer};
  return api::Trace::wrap(kind == DType::bool_ ? Operand::loose_bool(integer != 0)
                          : is_float(kind)     ? Operand::loose_float(real)
                                               : Operand::loose_integer(number));
}

namespace api {

Trace::Scope::Scope() : birth_(++scopes_begun) { current_trace->scopes_.push_back(this); }
Trace::Scope::~Scope() { current_trace->scopes_.pop_back(); }

Trace::Trace(std::string name, ir::Hints hints, int n_pes)
    : builder(std::move(name), hints, n_pes), outer_(std::exchange(current_trace, this)) {}

Trace::~Trace() { current_trace = outer_; }

bool& Trace::checks_loops() { return current_trace->checks_loops_; }

ir::build::Builder& Trace::at(Line line) {
  const Location location =
      std::make_shared<Frame>(Frame{line.file, "", line.number, 0, line.number});
  if (current_trace == nullptr) {
    throw Error(
        ErrorKind::type,
        format("{}:{}: tiles exist only inside the function of a Kernel", line.file, line.number),
        location);
  }
  current_trace->builder.set_location(location);
  return current_trace->builder;
}

const Operand& Trace::operand_of(const Variable& variable) {
  if (variable.operand_) return *variable.operand_;
  throw Error(ErrorKind::type, "A variable has no value here, or has one only on some paths");
}

Operands operands_of(const Index& index) {
  Operands operands;
  for (const TileLike& value : index) operands.push_back(operand_of(value));
  return operands;
}

}  // namespace api
}  // namespace tilewire
