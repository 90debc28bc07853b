#include "support/overlap.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory_resource>
#include <vector>

namespace tilewire {
namespace {

/// `stride` times any count from 0 to `most`.
struct Term {
  std::int64_t stride;
  std::int64_t most;

  [[nodiscard]] std::int64_t reach() const { return stride * most; }
};

using Terms = std::pmr::vector<Term>;

void add_terms(Terms& terms, const ArrayView& view) {
  const std::int64_t width = byte_width(view.dtype);
  terms.push_back({1, width - 1});
  for (std::size_t axis = 0; axis < view.shape.size(); ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] != 0)
      terms.push_back({std::abs(view.strides[axis]) * width, view.shape[axis] - 1});
  }
}

/// Sorts the terms, and joins each to a finer one whose multiples fill the gaps between its own.
void coalesce(Terms& terms) {
  std::ranges::sort(terms, {}, &Term::stride);
  auto last = terms.begin();
  for (auto next = last + 1; next != terms.end(); ++next) {
    if (next->stride % last->stride == 0 && next->stride <= last->reach() + last->stride) {
      last->most += next->reach() / last->stride;
    } else {
      *++last = *next;
    }
  }
  terms.erase(last + 1, terms.end());
}

/// Whether the terms, which together reach `reach`, can sum to `total`. That is a knapsack problem,
/// but views of one dense array leave only a count or two to try for each term.
bool may_sum_to(std::span<const Term> terms, std::int64_t reach, std::int64_t total, int& tries) {
  if (terms.empty()) return total == 0;
  const Term& coarsest = terms.back();
  const std::int64_t rest = reach - coarsest.reach();
  for (std::int64_t count = std::min(total / coarsest.stride, coarsest.most);
       count >= 0 && total - count * coarsest.stride <= rest; --count) {
    if (--tries < 0 ||
        may_sum_to(terms.first(terms.size() - 1), rest, total - count * coarsest.stride, tries)) {
      return true;
    }
  }
  return false;
}

}  // namespace

ByteRange byte_range(const ArrayView& view) {
  const auto address = reinterpret_cast<std::uintptr_t>(view.data);
  const std::int64_t width = byte_width(view.dtype);
  ByteRange range{address, address + width};
  for (std::size_t axis = 0; axis < view.shape.size(); ++axis) {
    if (view.shape[axis] == 0) return {address, address};
    const std::int64_t reach = (view.shape[axis] - 1) * view.strides[axis] * width;
    (reach < 0 ? range.begin : range.end) += reach;
  }
  return range;
}

bool may_overlap(const ArrayView& a, const ArrayView& b) {
  const ByteRange x = byte_range(a);
  const ByteRange y = byte_range(b);
  if (std::max(x.begin, y.begin) >= std::min(x.end, y.end)) return false;

  // A shared byte lies some way above the lowest of `a`, and some way below the highest of `b`.
  std::array<std::byte, 256> buffer;
  std::pmr::monotonic_buffer_resource arena(buffer.data(), buffer.size());
  Terms terms(&arena);
  terms.reserve(a.shape.size() + b.shape.size() + 2);
  add_terms(terms, a);
  add_terms(terms, b);
  coalesce(terms);
  int tries = 256;
  return may_sum_to(terms, static_cast<std::int64_t>(x.end - x.begin + y.end - y.begin - 2),
                    static_cast<std::int64_t>(y.end - 1 - x.begin), tries);
}

bool may_overlap_itself(const ArrayView& view) {
  const std::size_t rank = view.shape.size();
  for (std::size_t axis = 0; axis < rank; ++axis) {
    const std::int64_t stride = std::abs(view.strides[axis]);
    std::int64_t finer_reach = 0;
    for (std::size_t other = 0; other < rank; ++other) {
      if (other != axis && std::abs(view.strides[other]) <= stride)
        finer_reach += (view.shape[other] - 1) * std::abs(view.strides[other]);
    }
    if (view.shape[axis] > 1 && stride <= finer_reach)
      return std::ranges::count(view.shape, 0) == 0;
  }
  return false;
}

}  // namespace tilewire
