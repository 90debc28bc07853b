#include "cuda/analysis/element_bits.h"

#include <algorithm>

namespace tilewire::cuda {

using namespace ir;

LinearMap axis_bits(const Shape& shape, std::size_t axis) {
  int first = 0;
  for (std::size_t later = axis + 1; later < shape.size(); ++later) first += log2_of(shape[later]);
  return entries(identity_map(first + log2_of(shape[axis])), first);
}

LinearMap coordinate_map(const Shape& shape, std::size_t axis) {
  return dropping(element_count(shape), ~reach(axis_bits(shape, axis)));
}

LinearMap dropping(std::int64_t size, std::uint32_t dropped) {
  LinearMap map;
  int kept = 0;
  for (const std::uint32_t bit : identity_map(log2_of(size))) {
    map.push_back((bit & dropped) != 0 ? 0 : 1U << kept++);
  }
  return map;
}

LinearMap source_map(const Op& op) {
  const Shape& from = op.operands[0]->type.shape;
  const Shape& to = op.result()->type.shape;
  if (op.code != OpCode::permute && op.code != OpCode::broadcast) {
    return identity_map(log2_of(element_count(to)));
  }
  const auto axes = op.attrs.integers(Attr::axes);
  LinearMap map;
  for (std::size_t axis = to.size(); axis-- > 0;) {
    LinearMap bits = axis_bits(from, op.code == OpCode::permute ? axes[axis] : axis);
    bits.resize(log2_of(to[axis]));
    map = map + bits;
  }
  return map;
}

LinearMap inverse(const LinearMap& map) {
  LinearMap inverted(map.size());
  for (std::size_t bit = 0; bit < map.size(); ++bit) inverted[log2_of(map[bit])] = 1U << bit;
  return inverted;
}

std::uint32_t combined_bits(const Op& op) {
  if (op.attrs.flag(Attr::bits)) return op.attrs.get<std::uint32_t>(Attr::bits);
  return reach(axis_bits(op.operands[0]->type.shape, op.attrs.get(Attr::axis)));
}

LinearMap inputs_within(const LinearMap& map, std::uint32_t bits) {
  LinearMap inputs;
  for (std::size_t bit = 0; bit < map.size(); ++bit) {
    if (map[bit] != 0 && (map[bit] & ~bits) == 0) inputs.push_back(1U << bit);
  }
  return inputs;
}

LinearMap entries(const LinearMap& map, int first, int last) {
  const int end = std::clamp(last, 0, static_cast<int>(map.size()));
  return {map.begin() + std::min(first, end), map.begin() + end};
}

LinearMap operator+(LinearMap left, const LinearMap& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

LinearMap operator-(LinearMap map, const LinearMap& removed) {
  for (const std::uint32_t entry : removed) std::erase(map, entry);
  return map;
}

}  // namespace tilewire::cuda
