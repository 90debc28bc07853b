#pragma once

#include <functional>
#include <optional>
#include <string>

#include "tilewire/tile.h"

/// The calls of a kernel. Each means what the Python function of its name does.
namespace tilewire {

// ---- Control flow that depends on run-time values. C++'s own `if` and `for` run at compile time.
//
// The body of a loop runs again if it proves to assign to an outer variable, so it must change
// nothing but tiles and arrays. Such a variable must keep its dtype and shape.

void branch(const TileLike& condition, const std::function<void()>& then,
            const std::function<void()>& otherwise = {});
void for_range(const TileLike& stop, const std::function<void(Tile)>& body);
void for_range(const TileLike& start, const TileLike& stop, const TileLike& step,
               const std::function<void(Tile)>& body);
void while_loop(const std::function<Tile()>& condition, const std::function<void()>& body = {},
                Line line = Line::current());

// ---- The grid

Tile bid(int axis, Line line = Line::current());
Tile num_blocks(int axis, Line line = Line::current());

// ---- Memory

enum class PaddingMode : std::uint8_t { undetermined, zero, neg_zero, nan, pos_inf, neg_inf };
enum class MemoryOrder : std::uint8_t { weak, relaxed, acquire, release, acq_rel };
enum class MemoryScope : std::uint8_t { none, block, device, system };

struct AccessOptions {
  PaddingMode padding = PaddingMode::undetermined;
  /// Tile axis k runs along array axis `order[k]`. Empty keeps the array's order.
  Shape order{};
  MemoryOrder memory_order = MemoryOrder::weak;
  MemoryScope memory_scope = MemoryScope::none;
};

/// `index` counts tiles of `shape`.
Tile load(const Array& array, const Index& index, const Shape& shape,
          const AccessOptions& options = {}, Line line = Line::current());
void store(const Array& array, const Index& index, const TileLike& tile,
           const AccessOptions& options = {});

struct GatherOptions {
  std::optional<Tile> mask{};
  Tile padding_value = 0;
};

/// `indices` count elements.
Tile gather(const Array& array, const Index& indices, const GatherOptions& options = {},
            Line line = Line::current());
void scatter(const Array& array, const Index& indices, const TileLike& value,
             const std::optional<Tile>& mask = {});

enum class Atomic : std::uint8_t { add, xchg, min, max, bit_and, bit_or, bit_xor };

struct AtomicOptions {
  std::optional<Tile> mask{};
  MemoryOrder memory_order = MemoryOrder::acq_rel;
  MemoryScope memory_scope = MemoryScope::device;
};

/// These two return the old values.
Tile atomic(Atomic operation, const Array& array, const Index& indices, const TileLike& update,
            const AtomicOptions& options = {});
Tile atomic_cas(const Array& array, const Index& indices, const TileLike& expected,
                const TileLike& desired, const AtomicOptions& options = {});

// ---- Making and shaping tiles

Tile full(const Shape& shape, const TileLike& value, DType dtype);
Tile zeros(const Shape& shape, DType dtype, Line line = Line::current());
Tile arange(std::int64_t size, DType dtype = DType::int32, Line line = Line::current());
Tile cat(const TileLike& x, const TileLike& y, int axis);
Tile extract(const TileLike& x, const Index& index, const Shape& shape);

// ---- Arithmetic

Tile abs(const TileLike& x);
Tile ceil(const TileLike& x);
Tile cos(const TileLike& x);
Tile cosh(const TileLike& x);
Tile exp(const TileLike& x);
Tile exp2(const TileLike& x);
Tile floor(const TileLike& x);
Tile isnan(const TileLike& x);
Tile log(const TileLike& x);
Tile log2(const TileLike& x);
Tile rsqrt(const TileLike& x);
Tile sin(const TileLike& x);
Tile sinh(const TileLike& x);
Tile sqrt(const TileLike& x);
Tile tan(const TileLike& x);
Tile tanh(const TileLike& x);

Tile atan2(const TileLike& x, const TileLike& y);
Tile cdiv(const TileLike& x, const TileLike& y);
Tile maximum(const TileLike& x, const TileLike& y);
Tile minimum(const TileLike& x, const TileLike& y);
Tile pow(const TileLike& x, const TileLike& y);
Tile truediv(const TileLike& x, const TileLike& y);
Tile where(const TileLike& condition, const TileLike& x, const TileLike& y);

/// Without an axis these reduce all.
Tile sum(const TileLike& x, std::optional<int> axis = {}, bool keepdims = false);
Tile prod(const TileLike& x, std::optional<int> axis = {}, bool keepdims = false);
Tile max(const TileLike& x, std::optional<int> axis = {}, bool keepdims = false);
Tile min(const TileLike& x, std::optional<int> axis = {}, bool keepdims = false);
Tile argmax(const TileLike& x, std::optional<int> axis = {}, bool keepdims = false);
Tile argmin(const TileLike& x, std::optional<int> axis = {}, bool keepdims = false);
Tile cumsum(const TileLike& x, int axis = 0, bool reverse = false);
Tile cumprod(const TileLike& x, int axis = 0, bool reverse = false);

Tile mma(const TileLike& x, const TileLike& y, const TileLike& acc, bool fast_accumulate = false);
Tile matmul(const TileLike& x, const TileLike& y);

// ---- Output

/// `format` is as for C's `printf`.
void print(const std::string& format, const Index& values = {}, Line line = Line::current());
void assert_that(const TileLike& condition, const std::string& message = "");

}  // namespace tilewire
