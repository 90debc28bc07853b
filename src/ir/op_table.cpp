#include "ir/op_table.h"

#include "support/words.h"

namespace tilewire::ir {
namespace {

std::vector<Attr> attributes_named(std::string_view names) {
  std::vector<Attr> attributes;
  for (const std::string_view name : words(names)) {
    for (const AttrInfo& attribute : attribute_table()) {
      if (attribute.name == name) attributes.push_back(attribute.attr);
    }
  }
  return attributes;
}

}  // namespace

std::span<const OpInfo> op_table() {
  static const std::vector<OpInfo> table{
#define OP(code, name, rule, effects, attributes) \
  {OpCode::code, name, effects, attributes_named(attributes)},
#include "ir/ops.def"
#undef OP
  };
  return table;
}

const OpInfo& info(OpCode code) { return op_table()[static_cast<int>(code)]; }

std::optional<OpCode> op_named(std::string_view name) {
  for (const OpInfo& op : op_table()) {
    if (op.name == name) return op.code;
  }
  return std::nullopt;
}

}  // namespace tilewire::ir
