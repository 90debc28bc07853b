#include "cuda/access_layouts.h"

#include <algorithm>

#include "cuda/element_bits.h"

namespace tilewire::cuda {

using namespace ir;

Layout blocked_layout(const Shape& shape, std::optional<std::size_t> fastest, int vector,
                      int thread_bits) {
  const LinearMap first = fastest ? axis_bits(shape, *fastest) : LinearMap{};
  const LinearMap bits = first + (identity_map(log2_of(element_count(shape))) - first);
  const int in_vector = std::clamp(static_cast<int>(bits.size()) - thread_bits, 0, log2_of(vector));
  Layout layout{entries(bits, 0, in_vector) + entries(bits, in_vector + thread_bits),
                entries(bits, in_vector, in_vector + thread_bits)};
  layout.threads.resize(thread_bits);
  return layout;
}

Layout coalesced_layout(const Op& access, const passes::Alignment& alignment, int thread_bits) {
  const Type& tile = passes::accessed_tile(access)->type;
  const auto axis = alignment.contiguous_axis(access);
  const std::int64_t vector = alignment.row_alignment(access) / byte_width(tile.dtype);
  return blocked_layout(tile.shape, axis,
                        axis ? static_cast<int>(std::min(vector, tile.shape[*axis])) : 1,
                        thread_bits);
}

LinearMap holders(const Layout& layout, const LinearMap& elements) {
  LinearMap registers;
  for (const std::uint32_t element : elements)
    registers.push_back(preimage(layout.registers, element).value_or(0));
  return registers;
}

LinearMap vector_registers(const Layout& layout, const Shape& shape, std::size_t axis,
                           int longest) {
  LinearMap registers;
  for (const std::uint32_t bit : entries(axis_bits(shape, axis), 0, log2_of(longest))) {
    const auto holder = preimage(layout.registers, bit);
    if (!holder) break;
    registers.push_back(*holder);
  }
  return registers;
}

int contiguous_run(const Layout& layout, const Shape& shape, std::size_t axis) {
  const LinearMap bits = axis_bits(shape, axis);
  const std::uint32_t lanes = reach(entries(layout.threads, 0, Layout::kLaneBits));
  std::size_t run = vector_registers(layout, shape, axis, static_cast<int>(shape[axis])).size();
  while (run < bits.size() && (bits[run] & lanes) != 0) ++run;
  return 1 << run;
}

}  // namespace tilewire::cuda
