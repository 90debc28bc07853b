#pragma once

#include <string>
#include <vector>

#include "cpu/monitors/monitor.h"
#include "support/array_view.h"

namespace tilewire::cpu {

/// Adjacent elements of an array.
struct Run {
  std::byte* start;
  std::size_t bytes;

  [[nodiscard]] std::byte* end() const { return start + bytes; }
};

/// The memory that an access is about to touch. An object serves one access after another.
class Footprint {
 public:
  void find(const Probe& probe);
  void find(const tilewire::ArrayView& whole);

  /// They may overlap, if the access names an element twice.
  [[nodiscard]] const std::vector<Run>& runs() const { return runs_; }
  [[nodiscard]] std::size_t bytes() const;

  /// The coordinates of a tile that is not all inside the array, or of the first element outside
  /// that the mask leaves on. Absent if there is none.
  [[nodiscard]] const std::optional<std::vector<std::int64_t>>& stray() const { return stray_; }

  template <class Visit>
  void for_each_element(int width, Visit visit) const {
    for (const Run& run : runs_) {
      for (std::byte* element = run.start; element < run.end(); element += width) visit(element);
    }
  }

 private:
  struct Axis {
    std::int64_t count;
    std::int64_t step;  // in bytes
  };

  void find_box(const Probe& probe);
  void find_indexed(const Probe& probe);
  /// `kRank` is the rank, so that the axes stay in registers, or else only a bound on it.
  template <int kRank>
  void find_indexed_of_rank(const Probe& probe);
  void add_box(std::byte* start, std::span<Axis> axes, int width);
  void add_rows(std::byte* start, std::span<const Axis> axes, std::size_t row_bytes);
  void add(std::byte* start, std::size_t bytes);

  std::vector<Run> runs_;
  std::optional<std::vector<std::int64_t>> stray_;
};

/// Where an address of `array` lies in the launching PE's own copy.
const std::byte* in_own_copy(const ArrayView& array, const std::byte* address);

}  // namespace tilewire::cpu
