#include "support/dlpack_types.h"

#include <algorithm>

#include "support/format.h"
#include "tilewire/error.h"

namespace tilewire {
namespace {

// The header of DLPack 0.6, which Debian 12 has, does not name these codes.
constexpr std::uint8_t kBool = 6;
constexpr std::uint8_t kFloat8E4m3fn = 10;
constexpr std::uint8_t kFloat8E5m2 = 12;
constexpr std::uint8_t kFloat8E8m0fnu = 14;

struct DlpackType {
  DType dtype;
  std::uint8_t code;
};

constexpr DlpackType kDlpackTypes[] = {
    {DType::float32, kDLFloat},
    {DType::bfloat16, kDLBfloat},
    {DType::float16, kDLFloat},
    {DType::int32, kDLInt},
    {DType::int64, kDLInt},
    {DType::float64, kDLFloat},
    {DType::bool_, kBool},
    {DType::int8, kDLInt},
    {DType::int16, kDLInt},
    {DType::uint8, kDLUInt},
    {DType::uint16, kDLUInt},
    {DType::uint32, kDLUInt},
    {DType::uint64, kDLUInt},
    {DType::float8_e4m3fn, kFloat8E4m3fn},
    {DType::float8_e5m2, kFloat8E5m2},
    {DType::float8_e8m0fnu, kFloat8E8m0fnu},
};

}  // namespace

DType from_dlpack(DLDataType type) {
  for (const auto& [dtype, code] : kDlpackTypes) {
    if (type.code == code && type.bits == bit_width(dtype) && type.lanes == 1) return dtype;
  }
  throw Error(ErrorKind::argument_type,
              format("kernels have no dtype for its elements (DLPack type {}, {} x {} bits)",
                     type.code, type.lanes, type.bits));
}

std::optional<DLDataType> to_dlpack(DType dtype) {
  const auto* found = std::ranges::find(kDlpackTypes, dtype, &DlpackType::dtype);
  if (found == std::end(kDlpackTypes)) return std::nullopt;
  return DLDataType{found->code, static_cast<std::uint8_t>(bit_width(dtype)), 1};
}

Device from_dlpack(DLDevice device) {
  switch (device.device_type) {
    case kDLCPU:
    case kDLCUDAHost: return {};
    case kDLCUDA:
    case kDLCUDAManaged: return {device.device_id};
    default:
      throw Error(ErrorKind::argument_value,
                  format("it is neither in host nor in CUDA memory (DLPack device type {})",
                         static_cast<int>(device.device_type)));
  }
}

}  // namespace tilewire
