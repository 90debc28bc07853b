#include "ir/ir.h"

#include <iterator>
#include <utility>

namespace tilewire::ir {
namespace {

void clone_into(const Region& source, Region& copy, ValueMap& copies) {
  for (const auto& argument : source.arguments) {
    copies[argument.get()] = copy.add_argument(argument->type, argument->name);
  }
  Cursor cursor = Cursor::at_end(copy);
  for (const auto& op : source.ops) clone(*op, cursor, copies);
}

}  // namespace

Value* Op::add_result(Type type) {
  return results.emplace_back(std::make_unique<Value>(Value{std::move(type), "", this, nullptr}))
      .get();
}

Region& Op::add_region() {
  Region& added = *regions.emplace_back(std::make_unique<Region>());
  added.parent = this;
  return added;
}

// NOLINTNEXTLINE(readability-make-member-function-const)
void Op::erase() { parent->ops.erase(position); }

Value* Region::add_argument(Type type, std::string name) {
  auto value = std::make_unique<Value>(Value{std::move(type), std::move(name), nullptr, this});
  return arguments.emplace_back(std::move(value)).get();
}

Value* Kernel::add_parameter(Type type, std::string parameter_name, ArrayFacts array_facts) {
  facts.push_back(array_facts);
  return body->add_argument(std::move(type), std::move(parameter_name));
}

Cursor Cursor::at_end(Region& region, Location location) {
  return {region, region.ops.end(), std::move(location)};
}

Cursor Cursor::at_start(Region& region, Location location) {
  return {region, region.ops.begin(), std::move(location)};
}

Cursor Cursor::before(Op& op) { return {*op.parent, op.position, op.location}; }

Cursor Cursor::after(Op& op) { return {*op.parent, std::next(op.position), op.location}; }

Cursor Cursor::after_definition(const Value& value, Location location) {
  Cursor cursor = value.op != nullptr ? after(*value.op) : at_start(*value.region);
  cursor.set_location(std::move(location));
  return cursor;
}

Op& Cursor::add(OpCode code, Values operands, const std::vector<Type>& results, Attributes attrs) {
  const auto position = region_->ops.insert(next_, std::make_unique<Op>());
  Op& op = **position;
  op.code = code;
  op.operands = std::move(operands);
  op.attrs = std::move(attrs);
  op.location = location_;
  op.parent = region_;
  op.position = position;
  for (const Type& type : results) op.add_result(type);
  return op;
}

Value* Cursor::value(OpCode code, Values operands, const Type& type, Attributes attrs) {
  return add(code, std::move(operands), {type}, std::move(attrs)).result();
}

Value* Cursor::constant(const Type& type, std::int64_t number) {
  const AttrValue held = is_float(type.dtype) ? AttrValue{static_cast<double>(number)} : number;
  return value(OpCode::constant, {}, type, {{Attr::value, held}});
}

void Cursor::take(Op& op) {
  if (op.parent == region_ && op.position == next_) {
    ++next_;
    return;
  }
  region_->ops.splice(next_, op.parent->ops, op.position);
  op.parent = region_;
}

void walk(const Region& region, const std::function<void(Op&)>& visit) {
  for (const auto& op : region.ops) {
    visit(*op);
    for (const auto& inner : op->regions) walk(*inner, visit);
  }
}

std::vector<Op*> all_ops(const Region& region) {
  std::vector<Op*> ops;
  walk(region, [&](Op& op) { ops.push_back(&op); });
  return ops;
}

void replace_uses(const Region& region, const ValueMap& replacements) {
  if (replacements.empty()) return;
  walk(region, [&](Op& op) {
    for (Value*& operand : op.operands) {
      for (auto found = replacements.find(operand); found != replacements.end();
           found = replacements.find(operand)) {
        operand = found->second;
      }
    }
  });
}

Op& clone(const Op& op, Cursor& cursor, ValueMap& copies) {
  Op& copy = cursor.add(op.code, op.operands, {}, op.attrs);
  copy.location = op.location;
  for (Value*& operand : copy.operands) {
    if (const auto found = copies.find(operand); found != copies.end()) operand = found->second;
  }
  for (const auto& region : op.regions) clone_into(*region, copy.add_region(), copies);
  for (const auto& result : op.results) {
    Value* value = copy.add_result(result->type);
    value->name = result->name;
    copies[result.get()] = value;
  }
  return copy;
}

Value* team_of(const Op& op) {
  return !op.operands.empty() && op.operands.back()->type.is_team() ? op.operands.back() : nullptr;
}

int members_of(const Op& op, const Kernel& kernel) {
  const Value* team = team_of(op);
  return team != nullptr ? team->type.members : kernel.n_pes;
}

bool makes_view(const Op& op) {
  return op.code == OpCode::slice || op.code == OpCode::raw_memory ||
         op.code == OpCode::strided_view;
}

Op* multicast_of(const Value* array) {
  Op* op = array->op;
  while (op != nullptr && makes_view(*op)) {
    op = op->operands[0]->op;
  }
  if (op == nullptr) return nullptr;
  return op->code == OpCode::multicast || op->code == OpCode::multimem ? op : nullptr;
}

Kernel clone(const Kernel& kernel) {
  Kernel copy{kernel.name, std::make_unique<Region>(), kernel.facts, kernel.hints, kernel.location};
  copy.n_pes = kernel.n_pes;
  copy.aliasing = kernel.aliasing;
  ValueMap copies;
  clone_into(*kernel.body, *copy.body, copies);
  return copy;
}

Kernel with_aliasing(const Kernel& kernel, Aliasing aliasing) {
  Kernel copy = clone(kernel);
  copy.aliasing = std::move(aliasing);
  if (!copy.aliasing.empty()) copy.aliasing.resize(copy.body->arguments.size());
  return copy;
}

void swap_results(Op& old, std::size_t i, Op& heir, std::size_t j) {
  std::swap(old.results.at(i), heir.results.at(j));
  old.result(i)->op = &old;
  old.result(i)->name = heir.result(j)->name;
  heir.result(j)->op = &heir;
}

Op* target_of(const Op& terminator) {
  Op* owner = terminator.parent->parent;
  if (terminator.code == OpCode::yield) return owner;
  while (owner != nullptr && owner->code == OpCode::if_) owner = owner->parent->parent;
  const bool is_loop =
      owner != nullptr && (owner->code == OpCode::for_ || owner->code == OpCode::loop);
  return is_loop ? owner : nullptr;
}

}  // namespace tilewire::ir
