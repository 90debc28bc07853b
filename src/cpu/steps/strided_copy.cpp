#include "cpu/steps/strided_copy.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "support/for_width.h"

namespace tilewire::cpu {
namespace {

using Axis = StridedCopy::Axis;

constexpr std::int64_t kCacheLineBytes = 64;

template <class T>
void fill(std::byte* to, const std::byte* element, std::int64_t count) {
  constexpr std::int64_t kPerLine = kCacheLineBytes / sizeof(T);
  T line[kPerLine];
  T value;
  std::memcpy(&value, element, sizeof(T));
  for (T& entry : line) entry = value;
  std::int64_t i = 0;
  for (; i + kPerLine <= count; i += kPerLine) std::memcpy(to + i * sizeof(T), line, sizeof(line));
  for (; i < count; ++i) std::memcpy(to + i * sizeof(T), &value, sizeof(T));
}

template <class T, bool kAtomic>
void copy_elements(std::byte* to, const std::byte* from, Axis rows, Axis columns) {
  for (std::int64_t i = 0; i < rows.extent; ++i) {
#pragma GCC unroll 4
    for (std::int64_t j = 0; j < columns.extent; ++j) {
      std::byte* target = to + i * rows.to_step + j * columns.to_step;
      const std::byte* source = from + i * rows.from_step + j * columns.from_step;
      if constexpr (kAtomic) {
        const T value = __atomic_load_n(reinterpret_cast<const T*>(source), __ATOMIC_ACQUIRE);
        __atomic_store_n(reinterpret_cast<T*>(target), value, __ATOMIC_RELEASE);
      } else {
        std::memcpy(target, source, sizeof(T));
      }
    }
  }
}

template <class T>
void copy_plane(std::byte* to, const std::byte* from, Axis rows, Axis columns) {
  constexpr std::int64_t kWidth = sizeof(T);
  const bool dense_rows = columns.to_step == kWidth && columns.extent >= 4;
  if (dense_rows && (columns.from_step == kWidth || columns.from_step == 0)) {
    for (std::int64_t i = 0; i < rows.extent; ++i, to += rows.to_step, from += rows.from_step) {
      if (columns.from_step == 0) {
        fill<T>(to, from, columns.extent);
      } else {
        std::memcpy(to, from, columns.extent * kWidth);
      }
    }
    return;
  }
  if (columns.extent <= 4 && rows.extent > columns.extent) {
    return copy_elements<T, false>(to, from, columns, rows);
  }
  // A transposition goes in strips, so that the few cache lines it has open are used up before
  // they evict one another.
  const bool transposes =
      rows.extent > 1 &&
      std::max(std::abs(columns.to_step), std::abs(columns.from_step)) >= kCacheLineBytes;
  const std::int64_t strip = transposes ? 8 : columns.extent;
  for (std::int64_t j = 0; j < columns.extent; j += strip) {
    const Axis part{std::min(strip, columns.extent - j), columns.to_step, columns.from_step};
    copy_elements<T, false>(to + j * part.to_step, from + j * part.from_step, rows, part);
  }
}

}  // namespace

template <bool kAtomic>
void StridedCopy::run_planes(std::byte* to, const std::byte* from, int axis) const {
  if (rank_ - axis > 2) {
    const Axis& outer = axes_[axis];
    for (std::int64_t i = 0; i < outer.extent; ++i) {
      run_planes<kAtomic>(to + i * outer.to_step, from + i * outer.from_step, axis + 1);
    }
    return;
  }
  const Axis rows = rank_ >= 2 ? axes_[rank_ - 2] : Axis{1, 0, 0};
  const Axis columns = rank_ >= 1 ? axes_[rank_ - 1] : Axis{1, 0, 0};
  for_width(width_, [&]<class T>(T) {
    if constexpr (kAtomic) {
      copy_elements<T, true>(to, from, rows, columns);
    } else {
      copy_plane<T>(to, from, rows, columns);
    }
  });
}

void StridedCopy::run(std::byte* to, const std::byte* from) const {
  run_planes<false>(to, from, 0);
}

void StridedCopy::run_atomically(std::byte* to, const std::byte* from) const {
  run_planes<true>(to, from, 0);
}

void fill_elements(std::byte* to, const std::byte* element, int width, std::int64_t count) {
  for_width(width, [&]<class T>(T) { fill<T>(to, element, count); });
}

}  // namespace tilewire::cpu
