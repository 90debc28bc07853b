#pragma once

#include <cstdint>
#include <vector>

#include "tilewire/dtype.h"

/// The dtypes that `mma` takes, for the builder and the verifier.
namespace tilewire::ir {

/// An integer accumulator saturates after each run of so many products along K, as it does after
/// each instruction of the tensor cores.
inline constexpr std::int64_t kSaturationDepth = 32;

constexpr bool is_float8_factor(DType dtype) {
  return dtype == DType::float8_e4m3fn || dtype == DType::float8_e5m2;
}

/// Two factors have one dtype, but 8-bit integers may be mixed, and so may 8-bit floats.
constexpr bool factors_agree(DType x, DType y) {
  const auto is_byte = [](DType dtype) { return dtype == DType::int8 || dtype == DType::uint8; };
  return x == y || (is_byte(x) && is_byte(y)) || (is_float8_factor(x) && is_float8_factor(y));
}

/// The dtypes in which products of `factor` can be summed; none if it cannot be multiplied.
inline std::vector<DType> accumulators_of(DType factor) {
  using enum DType;
  switch (factor) {
    case float16:
    case float8_e4m3fn:
    case float8_e5m2: return {float16, float32};
    case bfloat16:
    case tfloat32:
    case float32: return {float32};
    case float64: return {float64};
    case int8:
    case uint8: return {int32};
    default: return {};
  }
}

}  // namespace tilewire::ir
