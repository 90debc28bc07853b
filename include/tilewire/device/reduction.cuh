#pragma once

#include "tilewire/device/numeric.cuh"
#include "tilewire/device/registers.cuh"

namespace tilewire::device {

/// One member's NaN reaches all, also through `min` and `max`: it is how a job learns of
/// divergence.
template <Reduction kHow, class T>
TILEWIRE_DEVICE T combine(T x, T y) {
  if constexpr (kHow == Reduction::sum) return op::add(x, y);
  if constexpr (kHow == Reduction::min) return op::min<false, true>(x, y);
  if constexpr (kHow == Reduction::max) return op::max<false, true>(x, y);
  if constexpr (kHow == Reduction::prod) return op::mul(x, y);
  if constexpr (kHow == Reduction::bit_and) return op::bit_and(x, y);
  if constexpr (kHow == Reduction::bit_or) return op::bit_or(x, y);
  if constexpr (kHow == Reduction::bit_xor) return op::bit_xor(x, y);
}

/// Combines vectors of `T` element by element, in the order in which they come. The 16-bit floats
/// combine in float and round once.
template <Reduction kHow, class T, int kBytes>
class Total {
 public:
  TILEWIRE_DEVICE void take(bool is_first, const Bits<kBytes>& vector) {
#pragma unroll
    for (u32 j = 0; j < kBytes / sizeof(T); ++j) {
      const auto next = op::promote(element_of<T>(vector, j));
      elements_[j] = is_first ? next : combine<kHow>(elements_[j], next);
    }
  }

  TILEWIRE_DEVICE Bits<kBytes> bits() const {
    Bits<kBytes> vector{};
#pragma unroll
    for (u32 j = 0; j < kBytes / sizeof(T); ++j) put_element(vector, j, convert<T>(elements_[j]));
    return vector;
  }

 private:
  Choose<Half<T>, float, T> elements_[kBytes / sizeof(T)] = {};
};

}  // namespace tilewire::device
