#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/builder/builder.h"
#include "ir/builder/typing.h"

/// The operations of the tile language. Each has the meaning of the Python function of its name.
namespace tilewire::ir::build {

using Axes = std::vector<std::int64_t>;

// ---- Element by element (arithmetic.cpp)

/// `code` is one of the IR's element-wise operations on one operand, or on two. Where the IR has it
/// for floats or integers only, the other kind is converted or composed.
Operand unary(Builder& builder, OpCode code, const Operand& x, const FloatOptions& options = {});
Operand binary(Builder& builder, OpCode code, const Operand& x, const Operand& y,
               const FloatOptions& options = {});
/// `code` is add, sub or mul. Nothing is promoted, and constants wrap too.
Operand wrapping(Builder& builder, OpCode code, const Operand& x, const Operand& y);
/// Unary plus.
Operand positive(Builder& builder, const Operand& x);
Operand compare(Builder& builder, Compare how, const Operand& x, const Operand& y);
Operand where(Builder& builder, const Operand& condition, const Operand& x, const Operand& y);
Operand astype(Builder& builder, const Operand& x, DType dtype, std::optional<Rounding> rounding);
Operand bitcast(Builder& builder, const Operand& x, DType dtype);
Operand assume_divisible_by(Builder& builder, const Operand& x, std::int64_t divisor);

// ---- Making and shaping tiles (shapes.cpp)

Operand full(Builder& builder, const Shape& shape, const Operand& value, DType dtype);
Operand arange(Builder& builder, std::int64_t size, DType dtype, const Operand& start,
               const Operand& step);
/// `elements` are scalars, in row-major order.
Operand astile(Builder& builder, const Operands& elements, const Shape& shape, DType dtype);
Operand reshape(Builder& builder, const Operand& x, Shape shape);
Operand broadcast_to(Builder& builder, const Operand& x, const Shape& shape);
Operand expand_dims(Builder& builder, const Operand& x, std::int64_t axis);
Operand permute(Builder& builder, const Operand& x, const Axes& axes);
Operand transpose(Builder& builder, const Operand& x, std::int64_t axis0, std::int64_t axis1);
Operand cat(Builder& builder, const Operands& tiles, std::int64_t axis);
Operand extract(Builder& builder, const Operand& x, const Operands& index, const Shape& shape);
Operand insert(Builder& builder, const Operand& x, const Operands& index, const Operand& value);
Operand pack_to_bytes(Builder& builder, const Operand& x);
Operand unpack_from_bytes(Builder& builder, const Operand& x, DType dtype);

// ---- Across elements (reductions.cpp, matrices.cpp)

/// `code` is add, mul, min or max. Without `axes`, all are reduced.
Operand reduce(Builder& builder, OpCode code, const Operand& x, const std::optional<Axes>& axes,
               bool keep_dims, const FloatOptions& options = {});
Operand scan(Builder& builder, OpCode code, const Operand& x, std::int64_t axis, bool reverse,
             const FloatOptions& options = {});
/// `code` is min or max.
Operand arg_reduce(Builder& builder, OpCode code, const Operand& x,
                   std::optional<std::int64_t> axis, bool keep_dims, bool propagate_nan);

/// Takes 2N scalars, the left group first, and gives N.
using Combiner = std::function<Operands(const Operands&)>;
Operands reduce_with(Builder& builder, const Operands& tiles, std::int64_t axis,
                     const Combiner& combine, const Operands& identities, bool keep_dims);
Operands scan_with(Builder& builder, const Operands& tiles, std::int64_t axis,
                   const Combiner& combine, const Operands& identities, bool reverse);

Operand mma(Builder& builder, const Operand& x, const Operand& y, const Operand& acc,
            bool fast_accumulate = false);
Operand matmul(Builder& builder, const Operand& x, const Operand& y);
Operand mma_scaled(Builder& builder, const Operand& x, const Operand& x_scale, const Operand& y,
                   const Operand& y_scale, const Operand& acc);

// ---- The grid and arrays (arrays.cpp)

/// `code` is block_id or grid_size.
Operand grid_query(Builder& builder, OpCode code, std::int64_t axis);
/// The start, stop and step of a `for`, as int32, or as int64 if any of them is.
Operands range_bounds(Builder& builder, const Operand& start, const Operand& stop,
                      const Operand& step);
Operand extent(Builder& builder, const Operand& array, std::int64_t axis);
Operand stride(Builder& builder, const Operand& array, std::int64_t axis);
Operand slice(Builder& builder, const Operand& array, std::int64_t axis, const Operand& start,
              const Operand& stop);
Operand raw_memory(Builder& builder, const Operand& array);
Operand strided_view(Builder& builder, const Operand& array, const Operands& shape,
                     const Operands& strides, bool aligned);
Operand misalignment(Builder& builder, const Operand& array);
Operand list_length(Builder& builder, const Operand& list);
Operand list_item(Builder& builder, const Operand& list, const Operand& index);

// ---- Memory (memory.cpp)

/// How an array is cut into tiles. Tile axis k runs along array axis `order[k]`, and tile i starts
/// at element `i * steps[k]`. A tile with no axes is one element.
struct Tiling {
  Shape shape;
  std::optional<Axes> order;   // the identity if absent
  std::optional<Shape> steps;  // `shape` if absent
};

struct Access {
  Padding padding = Padding::any;
  bool check_bounds = true;
  std::optional<std::int64_t> latency;
  bool allow_tma = true;
  Order order = Order::weak;
  Scope scope = Scope::none;
  bool prefetch = false;
};

/// Checks `tiling` against `array`, and fills in what is absent, with an entry for each array axis.
Tiling complete_tiling(const Operand& array, const Tiling& tiling);
Operand num_tiles(Builder& builder, const Operand& array, const Tiling& tiling, std::int64_t axis);
Operand load(Builder& builder, const Operand& array, const Tiling& tiling, const Operands& index,
             const Access& access = {});
/// These two broadcast `tile` to the tiling's shape.
void store(Builder& builder, const Operand& array, const Tiling& tiling, const Operands& index,
           const Operand& tile, const Access& access = {});
void atomic_store(Builder& builder, Combine how, const Operand& array, const Tiling& tiling,
                  const Operands& index, const Operand& tile);
/// What lies past the edge of `source` counts as zero.
void copy(Builder& builder, const Operand& target, const Operands& target_index,
          const Operand& source, const Operands& source_index, const Shape& shape);

/// The arrays have one dtype, and the same extents. Of matrices it may copy only some `rows`.
void copy_array(Builder& builder, const Operand& target, const Operand& source,
                const std::optional<Operand>& rows = {});

/// The elements that an access names one by one: an integer tile for each axis of the array.
struct Elements {
  Operand array;
  Operands indices;
  std::optional<Operand> mask;
};

Operand gather(Builder& builder, const Elements& elements, const Operand& padding,
               const Access& access = {});
void scatter(Builder& builder, const Elements& elements, const Operand& value,
             const Access& access = {});
Operand atomic(Builder& builder, Combine how, const Elements& elements, const Operand& update,
               const Access& access);
Operand atomic_cas(Builder& builder, const Elements& elements, const Operand& expected,
                   const Operand& desired, const Access& access);

/// One axis of advanced indexing: `length` elements from the scalar `index`, or without a length
/// the elements that the 1-D tile `index` names.
struct AxisIndex {
  Operand index;
  std::optional<std::int64_t> length;
};

Operand load_advanced(Builder& builder, const Operand& array, const std::vector<AxisIndex>& axes,
                      const Access& access = {});
void store_advanced(Builder& builder, const Operand& array, const std::vector<AxisIndex>& axes,
                    const Operand& tile, const Access& access = {});

// ---- Output (output.cpp)

void print(Builder& builder, std::string_view pattern, const Operands& values);
void assert_that(Builder& builder, const Operand& condition, const std::string& message);

// ---- Communication (communication.cpp)

/// Nothing stands for the world.
using Team = std::optional<Operand>;

struct FlagTest {
  Compare compare;
  FlagOrdering ordering = FlagOrdering::wrapping;
};

int n_pes(const Builder& builder, const Team& team = {});
Operand my_pe(Builder& builder, const Team& team = {});
Operand peer(Builder& builder, const Operand& array, const Operand& pe, const Team& team = {});
Operand multicast(Builder& builder, const Operand& array, const Team& team = {});

/// The copies behind a multicast address that another library has made, `bytes` from `array`'s.
Operand multimem(Builder& builder, const Operand& array, const Operand& bytes);
void signal(Builder& builder, Combine how, const Operand& flags, const Operands& index,
            const Operand& value);
Operand wait(Builder& builder, FlagTest how, const Operand& flags, const Operands& index,
             const Operand& value);
Operand wait_any(Builder& builder, FlagTest how, const Operand& flags, const Operand& value);
Operand test(Builder& builder, FlagTest how, const Operand& flags, const Operands& index,
             const Operand& value);
Operand epoch(Builder& builder, const Operand& flags);
/// Builds `transfer(i)`, which the launch runs once for each i below `count`, beside its blocks.
void transfers(Builder& builder, const Operand& count,
               const std::function<void(const Operand&)>& transfer);

void arrive(Builder& builder, const Team& team = {});
void await_arrivals(Builder& builder, const Team& team = {});
Operand all_reduce(Builder& builder, Combine how, const Operand& tile, const Team& team = {});
Operand pe_broadcast(Builder& builder, const Operand& tile, const Operand& root,
                     const Team& team = {});
Operand all_gather(Builder& builder, const Operand& tile, const Team& team = {});
Operand reduce_scatter(Builder& builder, Combine how, const Operand& rows, const Team& team = {});
Operand all_to_all(Builder& builder, const Operand& rows, const Team& team = {});

}  // namespace tilewire::ir::build
