#include "cpu/checker/bounds.h"

#include <algorithm>

#include "support/format.h"

namespace tilewire::cpu::check {
namespace {

using ir::OpCode;

[[noreturn]] void refuse(const Probe& probe, const std::string& index, const std::string& reason,
                         const char* cure) {
  const Block& block = probe.block;
  const ArrayView& array = probe.array();
  const char* verb = !probe.site.is_access() ? "slice" : probe.site.writes() ? "write" : "read";
  throw Error(ErrorKind::race,
              format("out of bounds: {}[{}]{} {}\n  {:<6} by {}\nLikely cure: {}.",
                     block.name_of(array.parameter), index,
                     block.launch->world != nullptr ? format(" of PE {}", array.pe) : "", reason,
                     verb, block.describe(), cure),
              probe.site.location);
}

std::string shape_of(const Probe& probe) {
  const auto extent = [](const ArrayView::Axis& axis) { return std::to_string(axis.extent); };
  return format("({})", join(std::span(probe.array().axes(), probe.site.first.rank), ", ", extent));
}

void check_raw_memory(const Probe& probe, const Footprint& footprint, const Launch& launch) {
  const ArrayView& array = probe.array();
  const std::byte* base = in_own_copy(array, array.data);
  const auto whole = std::ranges::find_if(launch.arrays, [&](const NamedArray& one) {
    return one.parameter == array.parameter && base >= one.low &&
           (base < one.high || one.low == one.high);
  });
  if (whole == launch.arrays.end()) return;
  const std::ptrdiff_t least = (whole->low - base) / probe.width();
  const std::ptrdiff_t end = (whole->high - base) / probe.width();
  for (const Run& run : footprint.runs()) {
    const std::ptrdiff_t first = (run.start - array.data) / probe.width();
    if (first >= least && (run.end() - array.data) / probe.width() <= end) continue;
    refuse(probe, format("offset {}", first < least ? first : std::max(first, end)),
           format("is outside the array's memory, which has the offsets {} to {}", least, end - 1),
           "raw memory checks only its mask, so mask the offsets that lie outside");
  }
}

}  // namespace

void check_bounds(const Probe& access, const Footprint& footprint, const Launch& launch) {
  const Site& site = access.site;
  // A flag out of range is an error in any run.
  if (site.code == OpCode::signal || site.reads_flag()) return;
  if (site.first.rank == 1 && access.array().axes()[0].extent == ArrayView::kUnbounded) {
    return check_raw_memory(access, footprint, launch);
  }
  if (!footprint.stray()) return;
  const std::vector<std::int64_t>& at = *footprint.stray();
  const bool is_box = site.code == OpCode::load || site.code == OpCode::store;
  const auto index = [&] {
    std::vector<std::string> spans;
    for (std::size_t k = 0; k < at.size(); ++k) {
      spans.push_back(is_box ? format("{}:{}", at[k], at[k] + site.shape[k]) : format("{}", at[k]));
    }
    return join(spans);
  };
  if (site.attributes.flag(ir::Attr::unchecked)) {
    refuse(access, index(), "is not inside the shape " + shape_of(access),
           "check_bounds=False promises that it is; leave that option out");
  }
  const bool pads = site.attributes.get<ir::Padding>(ir::Attr::padding) != ir::Padding::any;
  // No index into an empty array is better than another.
  const bool is_empty = std::ranges::count(std::span(access.array().axes(), site.first.rank), 0,
                                           &ArrayView::Axis::extent) > 0;
  if (is_box && footprint.runs().empty() && !pads && !is_empty) {
    refuse(access, index(), "is wholly outside the shape " + shape_of(access),
           "the index counts tiles, not elements; compare it and the grid with the array");
  }
}

void check_slice(const Probe& slice) {
  const std::int64_t axis = slice.site.attributes.get(ir::Attr::axis);
  const int width = byte_width(slice.site.first.index_dtype);
  const std::int64_t start = slice.block.integer(slice.operand(1), width);
  const std::int64_t stop = slice.block.integer(slice.operand(2), width);
  if (start >= 0 && start <= stop && stop <= slice.array().axes()[axis].extent) return;
  std::vector<std::string> spans(slice.site.first.rank, ":");
  spans[axis] = format("{}:{}", start, stop);
  refuse(slice, join(spans), "is no part of the shape " + shape_of(slice),
         "a slice needs 0 <= start <= stop <= extent; clamp its bounds");
}

}  // namespace tilewire::cpu::check
