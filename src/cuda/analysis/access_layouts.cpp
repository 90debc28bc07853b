#include "cuda/analysis/access_layouts.h"

#include <algorithm>

#include "cuda/analysis/element_bits.h"

namespace tilewire::cuda {

using namespace ir;

Layout blocked_layout(const Shape& shape, std::optional<std::size_t> fastest, int vector,
                      int thread_bits) {
  return blocked_layout(element_count(shape), fastest ? axis_bits(shape, *fastest) : LinearMap{},
                        vector, thread_bits);
}

Layout blocked_layout(std::int64_t size, const LinearMap& fastest, int vector, int thread_bits) {
  const LinearMap bits = fastest + (identity_map(log2_of(size)) - fastest);
  const int in_vector = std::clamp(static_cast<int>(bits.size()) - thread_bits, 0, log2_of(vector));
  Layout layout{entries(bits, 0, in_vector) + entries(bits, in_vector + thread_bits),
                entries(bits, in_vector, in_vector + thread_bits)};
  layout.threads.resize(thread_bits);
  return layout;
}

Layout copying_layout(const Type& tile, const LinearMap& fastest, int thread_bits) {
  const int vector = 16 / byte_width(tile.dtype);
  Layout layout = blocked_layout(tile.size(), fastest, vector,
                                 std::min(thread_bits, log2_of(tile.size() / vector)));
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

LinearMap vector_registers(const Layout& layout, const LinearMap& along, int longest) {
  LinearMap registers;
  for (const std::uint32_t bit : entries(along, 0, log2_of(longest))) {
    const auto holder = preimage(layout.registers, bit);
    if (!holder) break;
    registers.push_back(*holder);
  }
  return registers;
}

int contiguous_run(const Layout& layout, const LinearMap& along) {
  const std::uint32_t lanes = reach(entries(layout.threads, 0, Layout::kLaneBits));
  std::size_t run = vector_registers(layout, along, 1 << along.size()).size();
  while (run < along.size() && (along[run] & lanes) != 0) ++run;
  return 1 << run;
}

}  // namespace tilewire::cuda
