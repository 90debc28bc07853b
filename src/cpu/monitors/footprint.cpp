#include "cpu/monitors/footprint.h"

#include <algorithm>

namespace tilewire::cpu {

using ir::OpCode;

void Footprint::find(const Probe& probe) {
  runs_.clear();
  stray_.reset();
  const OpCode code = probe.site.code;
  if (code == OpCode::wait_any) {
    const auto [extent, stride] = probe.array().axes()[0];
    Axis axis{extent, stride * probe.width()};
    if (extent > 0) add_box(probe.array().data, {&axis, 1}, probe.width());
  } else if (code == OpCode::gather || code == OpCode::scatter || probe.site.is_update()) {
    find_indexed(probe);
  } else {
    find_box(probe);
  }
}

void Footprint::find(const tilewire::ArrayView& whole) {
  runs_.clear();
  stray_.reset();
  if (std::ranges::count(whole.shape, 0) > 0) return;
  const int width = byte_width(whole.dtype);
  std::vector<Axis> axes;
  for (std::size_t k = 0; k < whole.shape.size(); ++k) {
    axes.push_back({whole.shape[k], whole.strides[k] * width});
  }
  add_box(whole.data, axes, width);
}

std::size_t Footprint::bytes() const {
  std::size_t total = 0;
  for (const Run& run : runs_) total += run.bytes;
  return total;
}

/// A flag is a box of one element.
void Footprint::find_box(const Probe& probe) {
  const ArrayView& array = probe.array();
  const Site& site = probe.site;
  const int rank = site.first.rank;
  const int width = probe.width();
  const int index_width = byte_width(site.first.index_dtype);
  const auto origin = [&](int k) { return probe.block.integer(probe.operand(1 + k), index_width); };

  std::array<Axis, ir::kMaxRank> axes;
  std::byte* start = array.data;
  bool is_cut = false;
  bool is_empty = false;
  for (int k = 0; k < rank; ++k) {
    const auto [extent, stride] = array.axes()[k];
    const std::int64_t size = site.shape.empty() ? 1 : site.shape[k];
    const std::int64_t from = origin(k);
    if (from >= extent || from <= -size || extent == 0) {
      is_cut = is_empty = true;
      break;
    }
    const std::int64_t first = std::max<std::int64_t>(from, 0);
    axes[k] = {std::min(size - (first - from), extent - first), stride * width};
    is_cut = is_cut || axes[k].count < size;
    start += first * axes[k].step;
  }
  if (is_cut) {
    stray_.emplace(rank);
    for (int k = 0; k < rank; ++k) (*stray_)[k] = origin(k);
  }
  if (!is_empty) add_box(start, std::span(axes).first(rank), width);
}

void Footprint::find_indexed(const Probe& probe) {
  const int rank = probe.site.first.rank;
  if (rank == 1) return find_indexed_of_rank<1>(probe);
  if (rank == 2) return find_indexed_of_rank<2>(probe);
  find_indexed_of_rank<ir::kMaxRank>(probe);
}

template <int kRank>
void Footprint::find_indexed_of_rank(const Probe& probe) {
  const ArrayView& array = probe.array();
  const int rank = kRank < ir::kMaxRank ? kRank : probe.site.first.rank;
  const std::size_t width = probe.width();
  std::array<const std::int64_t*, kRank> coordinates;
  std::array<ArrayView::Axis, kRank> axes;
  for (int k = 0; k < rank; ++k) {
    coordinates[k] = probe.block.elements<std::int64_t>(probe.operand(1 + k));
    axes[k] = array.axes()[k];
  }
  const auto* mask = probe.block.elements<std::uint8_t>(probe.operand(1 + rank));
  const std::int64_t count = ir::element_count(probe.site.shape);
  runs_.resize(count);
  Run* next = runs_.data();
  std::byte* const data = array.data;
  const std::byte* end = nullptr;  // of the latest run
  for (std::int64_t i = 0; i < count; ++i) {
    if (mask[i] == 0) continue;
    bool inside = true;
    std::uint64_t offset = 0;
    for (int k = 0; k < rank; ++k) {
      const auto [extent, stride] = axes[k];
      const std::int64_t at = coordinates[k][i];
      inside = inside && (extent == ArrayView::kUnbounded || (at >= 0 && at < extent));
      offset += static_cast<std::uint64_t>(at) * stride * width;
    }
    if (inside) {
      std::byte* const start = data + static_cast<std::int64_t>(offset);
      if (end == nullptr || start != end) *next++ = {start, 0};
      next[-1].bytes += width;
      end = start + width;
    } else if (!stray_) {
      stray_.emplace(rank);
      for (int k = 0; k < rank; ++k) (*stray_)[k] = coordinates[k][i];
    }
  }
  runs_.resize(next - runs_.data());
}

/// Goes up through memory whatever the strides are, so that a transposed tile has long runs too.
void Footprint::add_box(std::byte* start, std::span<Axis> axes, int width) {
  for (Axis& axis : axes) {
    if (axis.step < 0) start += (axis.count - 1) * axis.step;
    axis = axis.count == 1 || axis.step == 0 ? Axis{1, 0} : Axis{axis.count, std::abs(axis.step)};
  }
  std::ranges::sort(axes, std::greater{}, &Axis::step);
  std::int64_t row_bytes = width;
  while (!axes.empty() && (axes.back().count == 1 || axes.back().step == row_bytes)) {
    row_bytes *= axes.back().count;
    axes = axes.first(axes.size() - 1);
  }
  add_rows(start, axes, row_bytes);
}

void Footprint::add_rows(std::byte* start, std::span<const Axis> axes, std::size_t row_bytes) {
  if (axes.empty()) return add(start, row_bytes);
  for (std::int64_t i = 0; i < axes[0].count; ++i) {
    add_rows(start + i * axes[0].step, axes.subspan(1), row_bytes);
  }
}

void Footprint::add(std::byte* start, std::size_t bytes) {
  if (!runs_.empty() && runs_.back().end() == start) {
    runs_.back().bytes += bytes;
  } else {
    runs_.push_back({start, bytes});
  }
}

const std::byte* in_own_copy(const ArrayView& array, const std::byte* address) {
  return array.symmetric != nullptr ? address - array.symmetric->peer_offsets[array.pe] : address;
}

}  // namespace tilewire::cpu
