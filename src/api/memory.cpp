// How a kernel sees the grid and its arrays, and how it prints.

#include "api/trace.h"
#include "tilewire/language.h"

namespace tilewire {
namespace {

namespace build = ir::build;
using api::apply;
using api::operand_of;
using api::Trace;

static_assert(static_cast<ir::Padding>(PaddingMode::neg_inf) == ir::Padding::neg_inf &&
              static_cast<ir::Order>(MemoryOrder::acq_rel) == ir::Order::acq_rel &&
              static_cast<ir::Scope>(MemoryScope::system) == ir::Scope::system &&
              static_cast<ir::Combine>(Atomic::bit_xor) == ir::Combine::bit_xor);

build::Tiling tiling_of(const Shape& shape, const AccessOptions& options) {
  return {shape, options.order.empty() ? std::nullopt : std::optional(options.order)};
}

template <class Options>
build::Access access_of(const Options& options, PaddingMode padding = PaddingMode::undetermined) {
  return {.padding = static_cast<ir::Padding>(padding),
          .order = static_cast<ir::Order>(options.memory_order),
          .scope = static_cast<ir::Scope>(options.memory_scope)};
}

build::Elements elements_of(const Array& array, const Index& indices,
                            const std::optional<Tile>& mask, Line line) {
  Trace::at(line);
  return {operand_of(array), api::operands_of(indices),
          mask ? std::optional(operand_of(*mask)) : std::nullopt};
}

}  // namespace

Tile bid(int axis, Line line) { return apply(line, build::grid_query, ir::OpCode::block_id, axis); }
Tile num_blocks(int axis, Line line) {
  return apply(line, build::grid_query, ir::OpCode::grid_size, axis);
}

DType Array::dtype(Line line) const {
  Trace::at(line);
  return operand_of(*this).dtype();
}

int Array::ndim(Line line) const {
  Trace::at(line);
  return operand_of(*this).rank();
}

Tile Array::shape(int axis, Line line) const { return apply(line, build::extent, *this, axis); }
Tile Array::stride(int axis, Line line) const { return apply(line, build::stride, *this, axis); }
Array Array::slice(int axis, const TileLike& start, const TileLike& stop) const {
  return apply<Array>(start.line, build::slice, *this, axis, start, stop);
}

Tile ArrayList::size(Line line) const { return apply(line, build::list_length, *this); }
Array ArrayList::operator[](const TileLike& index) const {
  return apply<Array>(index.line, build::list_item, *this, index);
}

Tile load(const Array& array, const Index& index, const Shape& shape, const AccessOptions& options,
          Line line) {
  return apply(line, build::load, array, tiling_of(shape, options), index,
               access_of(options, options.padding));
}

void store(const Array& array, const Index& index, const TileLike& tile,
           const AccessOptions& options) {
  apply<void>(tile.line, build::store, array, tiling_of(tile.tile.shape(tile.line), options), index,
              tile, access_of(options));
}

Tile gather(const Array& array, const Index& indices, const GatherOptions& options, Line line) {
  return apply(line, build::gather, elements_of(array, indices, options.mask, line),
               options.padding_value, build::Access{});
}

void scatter(const Array& array, const Index& indices, const TileLike& value,
             const std::optional<Tile>& mask) {
  apply<void>(value.line, build::scatter, elements_of(array, indices, mask, value.line), value,
              build::Access{});
}

Tile atomic(Atomic operation, const Array& array, const Index& indices, const TileLike& update,
            const AtomicOptions& options) {
  return apply(update.line, build::atomic, static_cast<ir::Combine>(operation),
               elements_of(array, indices, options.mask, update.line), update, access_of(options));
}

Tile atomic_cas(const Array& array, const Index& indices, const TileLike& expected,
                const TileLike& desired, const AtomicOptions& options) {
  return apply(expected.line, build::atomic_cas,
               elements_of(array, indices, options.mask, expected.line), expected, desired,
               access_of(options));
}

void print(const std::string& format, const Index& values, Line line) {
  apply<void>(line, build::print, format, values);
}

void assert_that(const TileLike& condition, const std::string& message) {
  apply<void>(condition.line, build::assert_that, condition, message);
}

}  // namespace tilewire
