#pragma once

#include <cstdint>
#include <span>

#include "ir/op_table.h"

/// What each generation of GPU has. The passes ask for a feature or a unit, and never for a name.
namespace tilewire::cuda {

/// An instruction that multiplies tiles, with where its operands live and how it completes.
struct MatrixUnit {
  /// In shared memory, the unit reads an operand in place, through a descriptor.
  enum class Storage : std::uint8_t { registers, shared, either };

  ir::OpCode op;
  bool tensor_cores;  // which take no float32 or float64
  int warps;          // that issue one instruction together
  int least_m;
  int least_n;
  int k_bytes;  // of one instruction; zero for one element
  Storage a;
  Storage b;
  Storage accumulator;
  bool asynchronous;  // the result is in flight until a wait
};

struct Architecture {
  int first_sm;  // compute capability, times ten
  int last_sm;
  /// Its code runs on that very chip alone, and NVRTC's name for it ends in "a".
  bool is_specific = false;
  int shared_bytes;                   // that one CTA may have
  std::span<const MatrixUnit> units;  // the fastest first
  bool tma = false;                   // and with it, the async proxy and its fences
  bool clusters = false;
  bool setmaxnreg = false;  // a warpgroup can hand its registers to the others
  bool elect = false;
  bool stmatrix = false;
  bool vector_atomics = false;
  bool multimem = false;
};

/// With `portable`, the row that has only what every GPU from sm_80 on has.
const Architecture& architecture_of(int sm, bool portable);

/// The unit whose operation is `op`; null for any other operation.
const MatrixUnit* unit_of(ir::OpCode op);

}  // namespace tilewire::cuda
