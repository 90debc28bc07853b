#include "passes/copies.h"

namespace tilewire::passes {

using namespace ir;

Value* source_of(const Op& copy) { return copy.operands[copy.operands.size() / 2]; }

Op& expand_copy(Op& copy) {
  const auto middle = copy.operands.begin() + std::ssize(copy.operands) / 2;
  Cursor at = Cursor::before(copy);
  Values stored(copy.operands.begin(), middle);
  stored.push_back(at.value(OpCode::load, {middle, copy.operands.end()},
                            Type::tile((*middle)->type.dtype, copy.attrs.integers(Attr::shape)),
                            {{Attr::padding, Padding::zero}, {Attr::latency, kStreamingLatency}}));
  Op& store = at.add(OpCode::store, stored);
  copy.erase();
  return store;
}

}  // namespace tilewire::passes
