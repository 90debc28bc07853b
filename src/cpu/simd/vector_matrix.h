#pragma once

#include <type_traits>

#include "cpu/simd/loop_forms.h"
#include "ir/products.h"

// The matrix product. For the linkage, see loop_forms.h.
namespace tilewire::cpu {
namespace {

#if defined(__AVX512F__)
constexpr std::size_t kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr std::size_t kVectorBytes = 32;
#else
constexpr std::size_t kVectorBytes = 16;
#endif

/// Works through `b` in panels two vectors wide. A panel is first copied to consecutive addresses,
/// since rows that lie a power of two apart would fight over a few sets of the cache. It then meets
/// six rows of `a` at a time, whose twelve sums stay in registers. Every sum runs in order of k.
/// Integers are summed from zero for each panel, and that is added with saturation.
template <class T>
class MatrixProduct {
 public:
  static void run(void* out, const void* a, const void* b, const void* acc, std::size_t m,
                  std::size_t n, std::size_t k) {
    for (std::size_t first = 0; first < k; first += kPanelDepth) {
      const std::size_t depth = k < kPanelDepth ? k : kPanelDepth;
      const Operands operands{static_cast<T*>(out), static_cast<const T*>(a) + first,
                              static_cast<const T*>(first == 0 ? acc : out), n, k};
      const T* rows_of_b = static_cast<const T*>(b) + first * n;
      if (n < kPanelWidth) {
        narrow(operands, rows_of_b, m, depth);
      } else {
        wide(operands, rows_of_b, m, depth);
      }
    }
  }

 private:
  static constexpr std::size_t kLanes = kVectorBytes / sizeof(T);
  static constexpr std::size_t kPanelWidth = 2 * kLanes;
  static constexpr bool kSaturates = std::is_integral_v<T>;
  static constexpr std::size_t kPanelDepth = kSaturates ? ir::kSaturationDepth : 128;
  static constexpr std::size_t kRows = 6;

  using Vector [[gnu::vector_size(kVectorBytes), gnu::aligned(alignof(T))]] = T;

  struct Operands {
    T* out;
    const T* a;
    const T* acc;
    std::size_t out_stride;  // also of `acc`
    std::size_t a_stride;

    [[nodiscard]] Operands at(std::size_t row, std::size_t column) const {
      const std::size_t offset = row * out_stride + column;
      return {out + offset, a + row * a_stride, acc + offset, out_stride, a_stride};
    }
  };

  static const Vector* vectors(const T* at) { return reinterpret_cast<const Vector*>(at); }
  static Vector* vectors(T* at) { return reinterpret_cast<Vector*>(at); }

  /// Of the int32 whose bits the lanes hold.
  static Vector add_saturating(Vector x, Vector y) {
    const Vector sum = x + y;
    const Vector limit = (x >> 31) + 0x7fff'ffff;
    return ((x ^ sum) & (y ^ sum)) >> 31 != 0 ? limit : sum;
  }

  template <std::size_t kCount>
  static void block(const Operands operands, const T* panel, std::size_t depth) {
    Vector left[kCount];
    Vector right[kCount];
#pragma GCC unroll 8
    for (std::size_t row = 0; row < kCount; ++row) {
      left[row] = kSaturates ? Vector{} : vectors(operands.acc + row * operands.out_stride)[0];
      right[row] = kSaturates ? Vector{} : vectors(operands.acc + row * operands.out_stride)[1];
    }
    std::size_t i = 0;
    do {
      const Vector b_left = vectors(panel + i * kPanelWidth)[0];
      const Vector b_right = vectors(panel + i * kPanelWidth)[1];
#pragma GCC unroll 8
      for (std::size_t row = 0; row < kCount; ++row) {
        const T factor = operands.a[row * operands.a_stride + i];
        left[row] += factor * b_left;
        right[row] += factor * b_right;
      }
    } while (++i < depth);
#pragma GCC unroll 8
    for (std::size_t row = 0; row < kCount; ++row) {
      if constexpr (kSaturates) {
        const T* acc = operands.acc + row * operands.out_stride;
        left[row] = add_saturating(vectors(acc)[0], left[row]);
        right[row] = add_saturating(vectors(acc)[1], right[row]);
      }
      vectors(operands.out + row * operands.out_stride)[0] = left[row];
      vectors(operands.out + row * operands.out_stride)[1] = right[row];
    }
  }

  static void against_panel(const Operands& operands, const T* panel, std::size_t m,
                            std::size_t depth) {
    std::size_t row = 0;
    // Two rows alone are too few to hide the latency of a sum, so eight go as four and four.
    for (; m - row >= kRows && m - row != 8; row += kRows) {
      block<kRows>(operands.at(row, 0), panel, depth);
    }
    for (; m - row >= 4; row += 4) block<4>(operands.at(row, 0), panel, depth);
    for (; row < m; ++row) block<1>(operands.at(row, 0), panel, depth);
  }

  static void wide(const Operands& operands, const T* b, std::size_t m, std::size_t depth) {
    alignas(64) T panel[kPanelDepth * kPanelWidth];
    const std::size_t n = operands.out_stride;
    for (std::size_t column = 0; column < n; column += kPanelWidth) {
      for (std::size_t i = 0; i < depth; ++i) {
        vectors(panel + i * kPanelWidth)[0] = vectors(b + i * n + column)[0];
        vectors(panel + i * kPanelWidth)[1] = vectors(b + i * n + column)[1];
      }
      against_panel(operands.at(0, column), panel, m, depth);
    }
  }

  /// Pads `b` and the sums to a whole panel.
  static void narrow(const Operands& operands, const T* b, std::size_t m, std::size_t depth) {
    constexpr std::size_t kBatch = 4;
    const std::size_t n = operands.out_stride;
    alignas(64) T panel[kPanelDepth * kPanelWidth];
    alignas(64) T sums[kBatch * kPanelWidth] = {};
    __builtin_memset(panel, 0, depth * kPanelWidth * sizeof(T));
    copy_rows(panel, kPanelWidth, b, n, depth, n);
    const std::size_t rows = m < kBatch ? m : kBatch;
    for (std::size_t row = 0; row < m; row += rows) {
      const Operands part = operands.at(row, 0);
      copy_rows(sums, kPanelWidth, part.acc, n, rows, n);
      against_panel({sums, part.a, sums, kPanelWidth, part.a_stride}, panel, rows, depth);
      copy_rows(part.out, n, sums, kPanelWidth, rows, n);
    }
  }

  static void copy_rows(T* to, std::size_t to_stride, const T* from, std::size_t from_stride,
                        std::size_t rows, std::size_t length) {
    for (std::size_t row = 0; row < rows; ++row) {
      __builtin_memcpy(to + row * to_stride, from + row * from_stride, length * sizeof(T));
    }
  }
};

inline MatrixLoop find_matrix(DType dtype) {
  switch (dtype) {
    case DType::float32: return MatrixProduct<float>::run;
    case DType::float64: return MatrixProduct<double>::run;
    case DType::int32: return MatrixProduct<u32>::run;
    default: return nullptr;
  }
}

}  // namespace
}  // namespace tilewire::cpu
