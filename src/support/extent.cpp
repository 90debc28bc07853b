#include "support/extent.h"

#include <algorithm>

#include "support/overlap.h"

namespace tilewire {

Extent extent_of(const ArrayView& view) {
  const auto [begin, end] = byte_range(view);
  return {view.data - (reinterpret_cast<std::uintptr_t>(view.data) - begin), end - begin};
}

void for_each_run(const ArrayView& view, const std::function<void(std::byte*, std::size_t)>& copy) {
  if (std::ranges::count(view.shape, 0) > 0) return;
  const std::int64_t width = byte_width(view.dtype);
  std::size_t outer = view.shape.size();
  std::int64_t run = 1;
  while (outer > 0 && (view.shape[outer - 1] == 1 || view.strides[outer - 1] == run)) {
    run *= view.shape[--outer];
  }
  const auto visit = [&](const auto& self, std::size_t axis, std::byte* at) -> void {
    if (axis == outer) return copy(at, run * width);
    for (std::int64_t i = 0; i < view.shape[axis]; ++i) {
      self(self, axis + 1, at + i * view.strides[axis] * width);
    }
  };
  visit(visit, 0, view.data);
}

}  // namespace tilewire
