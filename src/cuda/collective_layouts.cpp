#include "cuda/collective_layouts.h"

#include <algorithm>

#include "cuda/element_bits.h"

namespace tilewire::cuda {

using namespace ir;

Layout wire_layout(const Type& tile, bool has_pe_axis, int thread_bits) {
  constexpr int kVectorBytes = 16;
  const LinearMap bits = identity_map(log2_of(tile.size()));
  const int row = log2_of(tile.size() / (has_pe_axis ? tile.shape.front() : 1));
  const int vector = std::min(row, log2_of(kVectorBytes / byte_width(tile.dtype)));
  const int dealt = std::min(row, vector + thread_bits);
  Layout layout{entries(bits, 0, vector) + entries(bits, dealt), entries(bits, vector, dealt)};
  layout.threads.resize(thread_bits);
  return layout;
}

}  // namespace tilewire::cuda
