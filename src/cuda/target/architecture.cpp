#include "cuda/target/architecture.h"

#include <algorithm>
#include <array>

namespace tilewire::cuda {
namespace {

using ir::OpCode;
using enum MatrixUnit::Storage;

constexpr int kKiB = 1024;

// clang-format off
constexpr std::array<MatrixUnit, 3> kUnits{{
    // op                tensor warps M   N  K   A          B          accumulator async
    {OpCode::wgmma,      true,  4,    64, 8, 32, either,    shared,    registers,  true},
    {OpCode::warp_mma,   true,  1,    16, 8, 32, registers, registers, registers,  false},
    {OpCode::scalar_mma, false, 1,    1,  1, 0,  registers, registers, registers,  false},
}};
// clang-format on
constexpr std::span kPortableUnits = std::span(kUnits).subspan(1);

/// The first row that fits decides, and the last fits any GPU.
constexpr std::array<Architecture, 7> kArchitectures{{
    {.first_sm = 90,
     .last_sm = 90,
     .is_specific = true,
     .shared_bytes = 227 * kKiB,
     .units = kUnits,
     .tma = true,
     .clusters = true,
     .setmaxnreg = true,
     .elect = true,
     .stmatrix = true,
     .vector_atomics = true,
     .multimem = true},
    {.first_sm = 80, .last_sm = 80, .shared_bytes = 163 * kKiB, .units = kPortableUnits},
    {.first_sm = 87, .last_sm = 87, .shared_bytes = 163 * kKiB, .units = kPortableUnits},
    {.first_sm = 90,
     .last_sm = 90,
     .shared_bytes = 227 * kKiB,
     .units = kPortableUnits,
     .multimem = true},
    {.first_sm = 100,
     .last_sm = 119,
     .shared_bytes = 227 * kKiB,
     .units = kPortableUnits,
     .stmatrix = true,
     .multimem = true},
    {.first_sm = 120,
     .last_sm = 129,
     .shared_bytes = 99 * kKiB,
     .units = kPortableUnits,
     .stmatrix = true},
    {.first_sm = 0, .last_sm = 999, .shared_bytes = 99 * kKiB, .units = kPortableUnits},
}};

}  // namespace

const Architecture& architecture_of(int sm, bool portable) {
  return *std::find_if(kArchitectures.begin(), kArchitectures.end() - 1, [&](const auto& row) {
    return row.first_sm <= sm && sm <= row.last_sm && !(portable && row.is_specific);
  });
}

const MatrixUnit* unit_of(OpCode op) {
  const auto* unit = std::ranges::find(kUnits, op, &MatrixUnit::op);
  return unit != kUnits.end() ? unit : nullptr;
}

}  // namespace tilewire::cuda
