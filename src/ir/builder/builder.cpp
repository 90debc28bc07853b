#include "ir/builder/builder.h"

#include <algorithm>
#include <atomic>
#include <iterator>
#include <utility>

#include "ir/builder/early_exits.h"
#include "ir/builder/fail.h"
#include "ir/builder/typing.h"
#include "ir/verify.h"

namespace tilewire::ir::build {
namespace {

std::uint64_t next_serial() {
  static std::atomic<std::uint64_t> count{0};
  return ++count;
}

const Region* outer(const Region* region) {
  return region->parent != nullptr ? region->parent->parent : nullptr;
}

bool is_visible_from(const Value& value, const Region* region) {
  const Region* home = value.op != nullptr ? value.op->parent : value.region;
  while (region != nullptr && region != home) region = outer(region);
  return region != nullptr;
}

bool is_one_element(const Type& type) { return type.is_tile() && type.size() == 1; }

AttrValue attribute_for(const Operand& constant) {
  const Number value = *Operand::strict(constant.dtype(), *constant.constant).constant;
  if (const auto* real = std::get_if<double>(&value)) return *real;
  return static_cast<std::int64_t>(std::get<Integer>(value));
}

void refuse_to_carry(const Operand& operand) {
  if (operand.type.is_team()) {
    fail_type("A team cannot be chosen at run time; put the call in each branch instead");
  }
  if (operand.type.is_array() && multicast_of(operand.value) != nullptr) {
    fail_type("A multicast view cannot be chosen at run time; choose the array, and then take it");
  }
}

/// The operations that have no meaning on all the copies at once.
void check_multicast_use(OpCode code, const Values& operands) {
  if (operands.empty() || multicast_of(operands[0]) == nullptr) return;
  const DType dtype = operands[0]->type.dtype;
  switch (code) {
    case OpCode::load:
      if (dtype != DType::bool_ && !is_restricted_float(dtype)) return;
      fail_type("A load from a multicast view adds, which {} cannot", name(dtype));
    case OpCode::extent:
    case OpCode::stride:
    case OpCode::slice:
    case OpCode::raw_memory:
    case OpCode::strided_view:
    case OpCode::misalignment:
    case OpCode::store:
    case OpCode::copy_array:
    case OpCode::scatter:
    case OpCode::atomic:
    case OpCode::signal: return;
    default:
      fail_type("A multicast view takes tile loads, stores, scatters, atomics and signals, not {}",
                info(code).name);
  }
}

/// Gives a terminator to every region whose end cannot be reached.
void seal(Region& region) {
  for (const auto& op : region.ops) {
    for (const auto& inner : op->regions) seal(*inner);
  }
  if (!region.ops.empty() && region.terminator().has(kTerminator)) return;
  const Op& owner = *region.parent;
  Cursor cursor = Cursor::at_end(region, owner.location);
  Values operands;
  if (owner.code == OpCode::if_) {
    for (const auto& result : owner.results) {
      operands.push_back(cursor.value(OpCode::undefined, {}, result->type));
    }
    cursor.add(OpCode::yield, operands);
  } else {
    for (std::size_t i = owner.code == OpCode::for_ ? 1 : 0; i < region.arguments.size(); ++i) {
      operands.push_back(region.argument(i));
    }
    cursor.add(OpCode::continue_, operands);
  }
}

}  // namespace

Builder::Builder(std::string name, Hints hints, int n_pes)
    : region_(kernel_.body.get()), serial_(next_serial()) {
  kernel_.name = std::move(name);
  kernel_.hints = hints;
  kernel_.n_pes = n_pes;
}

Operand Builder::add_parameter(const Type& type, std::string name, ArrayFacts facts,
                               StaticAxes static_shape, StaticAxes static_strides) {
  if (type.rank > kMaxRank) {
    fail(ErrorKind::unsupported, "The array {} has {} axes; the limit is {}", name, type.rank,
         kMaxRank);
  }
  Operand parameter = operand_for(kernel_.add_parameter(type, std::move(name), facts));
  parameter.static_shape = std::move(static_shape);
  parameter.static_strides = std::move(static_strides);
  parameter.static_shape.resize(type.rank);
  parameter.static_strides.resize(type.rank);
  return parameter;
}

ArrayFacts Builder::facts_of(const Operand& array) const {
  const auto& parameters = kernel_.body->arguments;
  const auto found = std::ranges::find(parameters, array.value, &std::unique_ptr<Value>::get);
  return found != parameters.end() ? kernel_.facts[found - parameters.begin()] : ArrayFacts{};
}

Kernel Builder::finish() {
  kernel_.location = location_;
  Cursor::at_end(*kernel_.body, location_).add(OpCode::yield);
  turn_early_exits_into_branches(*kernel_.body);
  seal(*kernel_.body);
  verify(kernel_);
  serial_ = next_serial();
  region_ = discarded_.get();
  return std::move(kernel_);
}

void Builder::suggest_name(const Operand& operand, const std::string& name) const {
  if (operand.builder == serial_ && operand.value->name.empty()) operand.value->name = name;
}

Cursor Builder::cursor_for(OpCode code, const Operands& operands,
                           const std::vector<Type>& results) const {
  Op* owner = region_->parent;
  if (owner == nullptr || (owner->code != OpCode::reduce && owner->code != OpCode::scan)) {
    return Cursor::at_end(*region_, location_);
  }
  const auto refuse = [&](std::string_view what) {
    fail(ErrorKind::syntax, "The function given to {}() cannot {}", info(owner->code).name, what);
  };
  if (code == OpCode::if_) refuse("branch on a run-time value; use where() instead");
  if (code == OpCode::for_ || code == OpCode::loop) refuse("hold a loop");
  if (code == OpCode::reduce || code == OpCode::scan) refuse("hold another reduction or scan");
  if ((info(code).effects & kPure) == 0) refuse("touch memory, print or communicate");
  if (std::ranges::all_of(results, is_one_element) &&
      std::ranges::all_of(operands, is_one_element, &Operand::type)) {
    return Cursor::at_end(*region_, location_);
  }
  // Something like `array.shape[0]` does not depend on what is combined, so it can go outside.
  for (const Operand& operand : operands) {
    if (!operand.constant && can_see(operand) && !is_visible_from(*operand.value, owner->parent)) {
      refuse("work on tiles of more than one element");
    }
  }
  Cursor outside = Cursor::before(*owner);
  outside.set_location(location_);
  return outside;
}

Value* Builder::materialise(const Operand& operand, Cursor& cursor) const {
  if (operand.constant) {
    return cursor.value(OpCode::constant, {}, operand.type,
                        {{Attr::value, attribute_for(operand)}});
  }
  if (operand.builder != serial_ || !is_visible_from(*operand.value, &cursor.region())) {
    fail_type("This {} was made in another kernel, or in a branch or loop that has ended",
              describe(operand));
  }
  return operand.value;
}

Op& Builder::add(OpCode code, const Operands& operands, const std::vector<Type>& results,
                 Attributes attrs) {
  if (++operation_count_ > kMaxOperations) {
    fail(ErrorKind::unsupported,
         "The kernel unrolls to more than {} operations; use range() in place of static_iter()",
         kMaxOperations);
  }
  for (const Type& type : results) {
    if (type.is_tile()) check_shape(type.shape);
  }
  Cursor cursor = cursor_for(code, operands, results);
  Values values;
  for (const Operand& operand : operands) values.push_back(materialise(operand, cursor));
  check_multicast_use(code, values);
  return cursor.add(code, std::move(values), results, std::move(attrs));
}

Operand Builder::emit(OpCode code, const Operands& operands, const Type& type, Attributes attrs) {
  return operand_for(add(code, operands, {type}, std::move(attrs)).result());
}

Operand Builder::splat(const Operand& element, const Shape& shape) {
  if (shape.empty()) return element;
  return emit(OpCode::constant, {}, Type::tile(element.dtype(), shape),
              {{Attr::value, attribute_for(element)}});
}

Operand Builder::operand_for(Value* value) const {
  Operand operand;
  operand.type = value->type;
  operand.value = value;
  operand.builder = serial_;
  operand.static_shape.resize(value->type.rank);
  operand.static_strides.resize(value->type.rank);
  return operand;
}

Operand Builder::operand_like(Value* value, const Operand& like) const {
  Operand operand = operand_for(value);
  operand.static_shape = like.static_shape;
  operand.static_strides = like.static_strides;
  return operand;
}

int Builder::nesting() const {
  int depth = 0;
  for (const Region* around = outer(region_); around != nullptr; around = outer(around)) ++depth;
  return depth;
}

bool Builder::can_see(const Operand& operand) const {
  return operand.constant ||
         (operand.builder == serial_ && is_visible_from(*operand.value, region_));
}

Op& Builder::begin_control(OpCode code, const Operands& operands, int regions) {
  if (nesting() >= kMaxNesting) {
    fail(ErrorKind::unsupported, "Run-time branches and loops nest more than {} deep", kMaxNesting);
  }
  Op& op = add(code, operands);
  for (int i = 0; i < regions; ++i) op.add_region();
  return op;
}

Op& Builder::begin_if(const Operand& condition) {
  return begin_control(OpCode::if_, {truth(*this, condition)}, 2);
}

Op& Builder::begin_for(const Operand& start, const Operand& stop, const Operand& step) {
  Op& loop = begin_control(OpCode::for_, {start, stop, step}, 1);
  loop.region().add_argument(start.type);
  return loop;
}

Op& Builder::begin_loop() { return begin_control(OpCode::loop, {}, 1); }

Operand Builder::carry(Op& loop, const Operand& initial) {
  refuse_to_carry(initial);
  Cursor cursor = Cursor::before(loop);
  const bool inside = initial.builder == serial_ && !is_visible_from(*initial.value, loop.parent);
  loop.operands.push_back(inside ? cursor.value(OpCode::undefined, {}, initial.type)
                                 : materialise(initial, cursor));
  return operand_like(loop.region().add_argument(initial.type), initial);
}

Operand Builder::add_result(Op& op, const Operand& like) {
  return operand_like(op.add_result(like.type), like);
}

void Builder::terminate(Region& region, OpCode code,
                        const std::vector<std::optional<Operand>>& operands) {
  Op& terminator = Cursor::at_end(region, location_).add(code);
  Cursor cursor = Cursor::before(terminator);
  const Op& target = *target_of(terminator);
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const auto& operand = operands[i];
    if (operand) refuse_to_carry(*operand);
    terminator.operands.push_back(
        operand ? materialise(*operand, cursor)
                : cursor.value(OpCode::undefined, {}, target.result(i)->type));
  }
}

Op* Builder::mark() const { return region_->ops.empty() ? nullptr : region_->ops.back().get(); }

Op& Builder::enclose_in_loop(Op* mark) {
  Op& loop = begin_loop();
  Cursor inside = Cursor::at_end(loop.region());
  auto next = mark != nullptr ? std::next(mark->position) : region_->ops.begin();
  while (next != loop.position) inside.take(**next++);
  return loop;
}

void Builder::discard(Op& op) { Cursor::at_end(*discarded_).take(op); }

}  // namespace tilewire::ir::build
