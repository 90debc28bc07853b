#include "ir/verify.h"

#include <algorithm>
#include <bit>
#include <unordered_set>

#include "ir/signatures.h"

namespace tilewire::ir {
namespace {

bool is_valid(const Layout& layout, std::int64_t size) {
  std::uint64_t sum = 0;
  for (const LinearMap* map : {&layout.registers, &layout.threads}) {
    for (const std::uint32_t entry : *map) {
      if (std::popcount(entry) > 1 || (entry == 0 && map == &layout.registers)) return false;
      sum += entry;
    }
  }
  const std::int64_t bits = reach(layout.registers) | reach(layout.threads);
  return bits == size - 1 && static_cast<std::int64_t>(sum) == bits;
}

bool is_valid(const Type& type) {
  return is_tile_shape(type.shape) && type.rank >= 0 && type.rank <= kMaxRank &&
         (type.index_dtype == DType::int32 || type.index_dtype == DType::int64) &&
         (!type.is_team() || (type.members >= 1 && type.members <= kMaxMembers)) &&
         (!type.layout || is_valid(*type.layout, type.size()));
}

bool holds_its_kind(const Attributes::Entry& entry) {
  const AttrInfo& attribute = info(entry.attr);
  const auto* integer = std::get_if<std::int64_t>(&entry.value);
  switch (attribute.kind) {
    case AttrKind::flag: return integer != nullptr && *integer == 1;
    case AttrKind::integer: return integer != nullptr;
    case AttrKind::number: return integer != nullptr || std::holds_alternative<double>(entry.value);
    case AttrKind::integers: return std::holds_alternative<std::vector<std::int64_t>>(entry.value);
    case AttrKind::text: return std::holds_alternative<std::string>(entry.value);
    case AttrKind::choice:
      return integer != nullptr && *integer >= 0 && *integer < std::ssize(attribute.choices);
  }
  return false;
}

[[noreturn]] void refuse(const std::string& fault, const Location& location) {
  throw Error(ErrorKind::internal, "invalid IR: " + fault, location);
}

class Verifier {
 public:
  explicit Verifier(const Kernel& kernel) : kernel_(kernel) {}

  void check(const Region& region, const Location& location) {
    if (region.ops.empty() || !region.terminator().has(kTerminator)) {
      refuse("a region does not end in a terminator", location);
    }
    for (const auto& argument : region.arguments) visible_.insert(argument.get());
    for (const auto& op : region.ops) check(*op);
    for (const auto& argument : region.arguments) visible_.erase(argument.get());
    for (const auto& op : region.ops) {
      for (const auto& result : op->results) visible_.erase(result.get());
    }
  }

 private:
  void check(const Op& op) {
    require(!op.has(kTerminator) || &op == &op.parent->terminator(), op, "to end its region");
    for (const Value* operand : op.operands) {
      require(visible_.contains(operand), op, "operands that are defined before it");
    }
    for (const auto& result : op.results) require(is_valid(result->type), op, "valid types");
    for (const auto& entry : op.attrs.entries()) {
      const auto& allowed = info(op.code).attributes;
      require(std::ranges::count(allowed, entry.attr) == 1 && holds_its_kind(entry), op,
              "attributes of its own, with valid values");
    }
    check_signature(op, members_of(op, kernel_));
    for (const auto& region : op.regions) check(*region, op.location);
    for (const auto& result : op.results) visible_.insert(result.get());
  }

  const Kernel& kernel_;
  std::unordered_set<const Value*> visible_;
};

}  // namespace

void verify(const Kernel& kernel) {
  if (kernel.facts.size() != kernel.body->arguments.size()) {
    refuse("each parameter needs its facts", kernel.location);
  }
  if (!kernel.aliasing.empty() && kernel.aliasing.size() != kernel.facts.size()) {
    refuse("either every parameter has an entry in the aliasing, or none", kernel.location);
  }
  if (kernel.n_pes < 0 || kernel.n_pes > kMaxMembers) {
    refuse("no world has that many PEs", kernel.location);
  }
  for (const auto& parameter : kernel.body->arguments) {
    const Type& type = parameter->type;
    const bool passable =
        type.is_scalar() || type.is_array() || type.is_team() || type.kind == Type::Kind::list;
    if (!is_valid(type) || !passable) {
      refuse("a parameter must be a scalar, an array, a list or a team", kernel.location);
    }
  }
  Verifier(kernel).check(*kernel.body, kernel.location);
}

}  // namespace tilewire::ir
