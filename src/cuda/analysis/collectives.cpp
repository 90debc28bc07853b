#include "cuda/analysis/collectives.h"

#include <algorithm>

#include "cuda/analysis/element_bits.h"
#include "tilewire/device/abi.h"

namespace tilewire::cuda {

using namespace ir;

Shape row_shape(const Op& collective) {
  const Shape& shape = collective.operands[0]->type.shape;
  const bool takes_rows =
      collective.code == OpCode::reduce_scatter || collective.code == OpCode::all_to_all;
  return {shape.begin() + (takes_rows ? 1 : 0), shape.end()};
}

int member_groups(const Op& collective, int thread_bits) {
  constexpr int kMostRowsOfAThread = 8;
  if (collective.code != OpCode::all_gather && collective.code != OpCode::all_to_all) return 1;
  const Type& all = collective.result()->type;
  const std::int64_t rows = all.shape[0];
  const std::int64_t vectors =
      std::max<std::int64_t>(all.size() / rows * byte_width(all.dtype) / kVectorBytes, 1);
  if (rows <= kMostRowsOfAThread || rows * vectors > device::kPlainPlaces) return 1;
  return static_cast<int>(std::clamp<std::int64_t>((1 << thread_bits) / vectors, 1, rows));
}

WireLayouts wire_layouts(const Op& collective, int thread_bits) {
  const int groups = log2_of(member_groups(collective, thread_bits));
  const int row = log2_of(element_count(row_shape(collective)));
  const auto layout_of = [&](const Type& tile) {
    const LinearMap bits = identity_map(log2_of(tile.size()));
    const int vector = std::min(row, log2_of(kVectorBytes / byte_width(tile.dtype)));
    const int dealt = std::min(row, vector + thread_bits) + (std::ssize(bits) > row ? groups : 0);
    Layout layout{entries(bits, 0, vector) + entries(bits, dealt), entries(bits, vector, dealt)};
    layout.threads.resize(thread_bits);
    return layout;
  };
  return {layout_of(collective.operands[0]->type), layout_of(collective.result()->type)};
}

bool splits_barriers(const Region& region) {
  int halves = 0;
  int pairs = 0;
  walk(region, [&](const Op& op) {
    if (op.code == OpCode::arrive || op.code == OpCode::await_arrivals) ++halves;
    if (op.code != OpCode::arrive) return;
    const Op& next = **std::next(op.position);
    if (next.code == OpCode::await_arrivals && next.operands == op.operands) ++pairs;
  });
  return halves != 2 * pairs;
}

}  // namespace tilewire::cuda
