#include "tilewire/dtype.h"

#include <array>

namespace tilewire {
namespace {

struct DTypeInfo {
  std::string_view name;
  int bits;
};

constexpr std::array<DTypeInfo, kDTypeCount> kDTypes{{
    {"bool_", 8},          {"int8", 8},           {"int16", 16},        {"int32", 32},
    {"int64", 64},         {"uint8", 8},          {"uint16", 16},       {"uint32", 32},
    {"uint64", 64},        {"float16", 16},       {"bfloat16", 16},     {"float32", 32},
    {"float64", 64},       {"tfloat32", 32},      {"float8_e4m3fn", 8}, {"float8_e5m2", 8},
    {"float8_e8m0fnu", 8}, {"float8_e5m3fnu", 8}, {"float4_e2m1fn", 4},
}};

}  // namespace

std::string_view name(DType dtype) { return kDTypes.at(static_cast<int>(dtype)).name; }

int bit_width(DType dtype) { return kDTypes.at(static_cast<int>(dtype)).bits; }

std::optional<DType> dtype_named(std::string_view name) {
  for (int i = 0; i < kDTypeCount; ++i) {
    if (kDTypes.at(i).name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

}  // namespace tilewire
