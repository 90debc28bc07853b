#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "ir/op_table.h"
#include "tilewire/dtype.h"

/// The precompiled loops that do a kernel's arithmetic, a tile at a time. They know the "native"
/// dtypes: `bool_`, the integers, `float32` and `float64`. Other floats are converted around them.
namespace tilewire::cpu {

/// `out[i] = f(a[i], b[i], c[i])` for `i < count`, a power of two. Spare operands are ignored.
/// `out` may be the very same memory as an operand whose elements are as wide.
using Loop = void (*)(void* out, const void* a, const void* b, const void* c, std::size_t count);

/// `out = acc + a @ b` on dense row-major matrices. `out` may be the very same memory as `acc`.
using MatrixLoop = void (*)(void* out, const void* a, const void* b, const void* acc, std::size_t m,
                            std::size_t n, std::size_t k);

/// Folds each of `rows` rows of `length` elements, at least `kShortestUsefulRun`, into one.
/// `scratch` holds half a row.
using FoldLoop = void (*)(void* out, const void* in, void* scratch, std::size_t rows,
                          std::size_t length);

/// Below this many elements, calling a loop costs more than running it.
inline constexpr std::int64_t kShortestUsefulRun = 16;

struct Operation {
  ir::OpCode code;
  DType dtype;                            // of the operands; for `select`, of the choices
  ir::Compare compare = ir::Compare::eq;  // never `gt` or `ge`: swap the operands instead
  bool propagate_nan = false;
};

/// The loops that gain from vector instructions, compiled once for each instruction set. Each
/// function gives null for what it lacks.
struct VectorLoops {
  std::string_view name;
  Loop (*elementwise)(Operation operation);
  /// Rounds to nearest even.
  Loop (*conversion)(DType from, DType to);
  FoldLoop (*fold)(Operation operation);
  /// For `float32`, `float64` and `int32`.
  MatrixLoop (*matrix)(DType dtype);
  /// Repeats the one element of `a`, which has `width` bytes.
  Loop (*repetition)(int width);
  /// Makes a subnormal `float32` a zero of its sign.
  Loop flush_subnormals;
};

extern const VectorLoops kBaselineLoops;
#ifdef __x86_64__
extern const VectorLoops kAvx2Loops;
extern const VectorLoops kAvx512Loops;
#endif

/// The widest set that this processor runs, but no wider than TILEWIRE_CPU_VECTORS allows.
const VectorLoops& vector_loops();

/// The loop of any element-wise operation on a native dtype, vectorised if it can be.
Loop elementwise_loop(const VectorLoops& vectors, Operation operation);

}  // namespace tilewire::cpu
