#include "comm/extent.h"

#include <algorithm>
#include <cstdlib>

namespace tilewire::comm {

Extent extent_of(const ArrayView& view) {
  if (std::ranges::count(view.shape, 0) > 0) return {view.data, 0};
  const std::int64_t width = byte_width(view.dtype);
  Extent extent{view.data, static_cast<std::size_t>(width)};
  for (std::size_t axis = 0; axis < view.shape.size(); ++axis) {
    const std::int64_t reach = (view.shape[axis] - 1) * view.strides[axis] * width;
    extent.start += std::min<std::int64_t>(reach, 0);
    extent.bytes += std::abs(reach);
  }
  return extent;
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

}  // namespace tilewire::comm
