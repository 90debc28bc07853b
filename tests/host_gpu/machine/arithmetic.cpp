// The instructions of ptx/numeric.cuh.

#include <algorithm>
#include <bit>
#include <cfenv>
#include <cmath>

#include "host_gpu/instructions.h"
#include "support/float_formats.h"

namespace host_gpu {
namespace {

using tilewire::DType;

DType dtype_of(Input type) {
  constexpr DType kDTypes[] = {DType::float16, DType::bfloat16, DType::tfloat32,
                               DType::float8_e4m3fn, DType::float8_e5m2};
  return kDTypes[static_cast<int>(type)];
}

const float* tabulate(Input type, u32 count) {
  auto* values = new float[count];
  for (u32 bits = 0; bits < count; ++bits) {
    values[bits] = static_cast<float>(tilewire::decode_float(bits, dtype_of(type)));
  }
  return values;
}

const float* const kF16Values = tabulate(Input::f16, 1 << 16);
const float* const kE4m3Values = tabulate(Input::e4m3, 1 << 8);

/// The operands are volatile so that the operation stays between the changes of rounding mode.
template <class T>
T apply(Operation operation, const volatile double& x, const volatile double& y,
        const volatile double& z) {
  switch (operation) {
    case Operation::add: return T(x) + T(y);
    case Operation::sub: return T(x) - T(y);
    case Operation::mul: return T(x) * T(y);
    case Operation::div: return T(x) / T(y);
    case Operation::sqrt: return std::sqrt(T(x));
    case Operation::fma: return std::fma(T(x), T(y), T(z));
    case Operation::convert: break;
  }
  return T(x);
}

}  // namespace

double compute(Operation operation, Direction direction, bool as_float, double x, double y,
               double z) {
  constexpr int kModes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  const bool directed = direction != Direction::nearest;
  if (directed) std::fesetround(kModes[static_cast<int>(direction)]);
  const volatile double result =
      as_float ? apply<float>(operation, x, y, z) : apply<double>(operation, x, y, z);
  if (directed) std::fesetround(FE_TONEAREST);
  return result;
}

float decode(Input type, u32 bits) {
  switch (type) {
    case Input::f16: return kF16Values[bits];
    case Input::bf16: return std::bit_cast<float>(bits << 16);
    case Input::e4m3: return kE4m3Values[bits];
    case Input::e5m2: return kF16Values[bits << 8];
    default: return std::bit_cast<float>(bits & ~0x1fffU);
  }
}

u32 encode(Input type, double value) {
  if (std::isnan(value))
    return type == Input::tf32 ? 0x7fffe000 : type < Input::tf32 ? 0x7fff : 0x7f;
  constexpr double kLargestE5m2 = 57344;
  if (type == Input::e5m2) value = std::clamp(value, -kLargestE5m2, kLargestE5m2);
  return tilewire::encode_float(value, dtype_of(type));
}

u32 fused_multiply_add(Input type, u32 x, u32 y, u32 z) {
  const double product = double{decode(type, x)} * decode(type, y);  // exact
  const double addend = decode(type, z);
  const double sum = product + addend;
  // Knuth's two-sum gives what the sum lost. Rounding to odd then keeps it from rounding twice.
  const double part = sum - product;
  const double lost = (product - (sum - part)) + (addend - part);
  const bool to_odd = std::isfinite(sum) && lost != 0 && std::bit_cast<u64>(sum) % 2 == 0;
  return encode(type, to_odd ? std::nextafter(sum, lost * INFINITY) : sum);
}

}  // namespace host_gpu
