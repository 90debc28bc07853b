#include <algorithm>

#include "cuda/analysis/effects.h"
#include "cuda/analysis/shared_layouts.h"
#include "cuda/lower/passes.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

/// A tensor map, then the address, extents and strides that it was last given.
constexpr int kStateBytes = 256;

const Type& buffer_of(const Op& copy) {
  return copy.operands[1 + copy.operands[0]->type.rank]->type;
}

bool need_one_map(const Op& a, const Op& b) {
  return a.code == b.code && a.operands[0] == b.operands[0] && buffer_of(a) == buffer_of(b) &&
         a.attrs.get(Attr::axis) == b.attrs.get(Attr::axis) &&
         a.attrs.flag(Attr::adds) == b.attrs.flag(Attr::adds);
}

void switch_maps(Region& role) {
  std::vector<const Op*> earlier;
  for (Op* copy : all_ops(role)) {
    const bool tma = copy->code == OpCode::tma_load || copy->code == OpCode::tma_store;
    if (!tma || is_parameter(copy->operands[0])) continue;
    const auto twin =
        std::ranges::find_if(earlier, [&](const Op* other) { return need_one_map(*other, *copy); });
    if (twin != earlier.end()) {
      copy->operands.push_back((*twin)->operands.back());
      continue;
    }
    Cursor at = Cursor::at_start(role, copy->location);
    const Type bytes = Type::shared(DType::uint8, {kStateBytes}, identity_map(8));
    Value* state = at.value(OpCode::shared_alloc, {}, bytes,
                            {{Attr::bytes, kStateBytes}, {Attr::outlives_uses, true}});
    copy->operands.push_back(at.value(OpCode::map_switch, {state}, bytes));
    earlier.push_back(copy);
  }
}

}  // namespace

void switch_maps(Kernel& kernel) {
  for (const Op* role : roles_of(kernel)) switch_maps(role->region());
}

}  // namespace tilewire::cuda
