#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "ir/builder/fail.h"
#include "ir/builder/operations.h"
#include "support/float_formats.h"

namespace tilewire::ir::build {
namespace {

constexpr std::int64_t kMaxLatency = 10;

template <class Choice>
std::string_view choice_name(Attr attr, Choice choice) {
  return info(attr).choices.at(static_cast<std::size_t>(choice));
}

bool takes_order(OpCode code, Order order) {
  switch (code) {
    case OpCode::load: return order != Order::release && order != Order::acq_rel;
    case OpCode::store: return order != Order::acquire && order != Order::acq_rel;
    case OpCode::atomic:
    case OpCode::atomic_cas: return order != Order::weak;
    default: return order == Order::weak;
  }
}

/// Checks `access`, and keeps those of its options that `code` has.
Attributes access_attributes(OpCode code, const Access& access) {
  if (access.latency && (*access.latency < 1 || *access.latency > kMaxLatency)) {
    fail_value("latency must be from 1 to {}, but is {}", kMaxLatency, *access.latency);
  }
  const std::string_view order = choice_name(Attr::order, access.order);
  if (!takes_order(code, access.order)) {
    fail_type("This access cannot have the memory order {}", order);
  }
  if ((access.order == Order::weak) != (access.scope == Scope::none)) {
    fail_type("The memory order {} {} memory scope", order,
              access.order == Order::weak ? "takes no" : "needs a");
  }
  const Attributes all{{Attr::padding, access.padding},
                       {Attr::unchecked, !access.check_bounds},
                       {Attr::latency, access.latency.value_or(0)},
                       {Attr::no_tma, !access.allow_tma},
                       {Attr::prefetch, access.prefetch},
                       {Attr::order, access.order},
                       {Attr::scope, access.scope}};
  Attributes kept;
  for (const auto& entry : all.entries()) {
    if (std::ranges::count(info(code).attributes, entry.attr) != 0) kept.set(entry);
  }
  return kept;
}

Operand padding_value(Padding padding, DType dtype) {
  if (padding == Padding::any || padding == Padding::zero)
    return Operand::strict(dtype, Integer{0});
  double value = std::numeric_limits<double>::infinity();
  if (padding == Padding::neg_inf) value = -value;
  if (padding == Padding::neg_zero) value = -0.0;
  if (padding == Padding::nan) value = std::numeric_limits<double>::quiet_NaN();
  const double held = is_float(dtype) ? round_float(value, dtype) : 1;
  if (held != value && !(std::isnan(held) && std::isnan(value))) {
    fail_type("{} has no {} to pad with", name(dtype), choice_name(Attr::padding, padding));
  }
  return Operand::strict(dtype, value);
}

void require_index_for_each_axis(const Operand& array, std::size_t count) {
  require_array(array);
  if (std::cmp_not_equal(count, array.rank())) {
    fail_type("The array has {} axes, so it needs as many indices, but got {}", array.rank(),
              count);
  }
}

/// The inverse of a complete tiling's order: for each array axis, the tile axis along it.
Axes tile_axes(const Tiling& tiling) {
  Axes axes(tiling.order->size());
  for (std::size_t k = 0; k < axes.size(); ++k) axes[(*tiling.order)[k]] = static_cast<int>(k);
  return axes;
}

/// The array, then the coordinates of the first element of tile `index`.
Operands tile_origin(Builder& builder, const Operand& array, const Tiling& tiling,
                     const Operands& index) {
  require_index_for_each_axis(array, index.size());
  Operands operands{array};
  for (const std::int64_t k : tile_axes(tiling)) {
    const Operand tile = index_scalar(builder, index[k], array.type.index_dtype, "an index");
    const std::int64_t step = (*tiling.steps)[k];
    const Operand size = convert_exactly(builder, Operand::loose_integer(step), tile.dtype());
    operands.push_back(step == 1 ? tile : wrapping(builder, OpCode::mul, tile, size));
  }
  return operands;
}

Operand in_array_order(Builder& builder, const Operand& tile, const Tiling& tiling) {
  return permute(builder, stretch(builder, tile, tiling.shape, "the tile"), tile_axes(tiling));
}

/// A 1-D tile as an index along `axis` of `rank` axes.
Operand along_axis(Builder& builder, const Operand& line, std::size_t axis, std::size_t rank) {
  Shape shape(rank, 1);
  shape[axis] = line.type.size();
  return with_shape(builder, line, shape);
}

Operand run_of_indices(Builder& builder, const Operand& start, std::int64_t length) {
  return arange(builder, length, start.dtype(), start, Operand::loose_integer(1));
}

/// The operands that every access by element starts with. The last is the mask.
Operands element_operands(Builder& builder, const Elements& elements) {
  require_index_for_each_axis(elements.array, elements.indices.size());
  Shape shape;
  for (const Operand& index : elements.indices) {
    if (!index.type.is_tile() || !is_integer(index.dtype())) {
      fail_type("Expected integers as an index, but got {}", describe(index));
    }
    shape = broadcast_shapes(shape, index.shape());
  }
  const Operand mask = elements.mask.value_or(Operand::loose_bool(true));
  if (mask.dtype() != DType::bool_) fail_type("The mask must be bool_, but is {}", describe(mask));
  Operands operands{elements.array};
  for (const Operand& index : elements.indices) {
    operands.push_back(stretch(builder, index, shape, "an index"));
  }
  operands.push_back(stretch(builder, mask, shape, "the mask"));
  return operands;
}

/// Appends a value for each element, in the array's dtype.
void append_data(Builder& builder, Operands& operands, const Operand& data, std::string_view role) {
  const Operand cast = cast_implicitly(builder, data, operands.front().dtype(), role);
  operands.push_back(stretch(builder, cast, operands.back().shape(), role));
}

void check_atomic_dtype(Combine how, DType dtype) {
  const bool has_floats = how == Combine::add || how == Combine::set;
  const int least_bits = how == Combine::add && is_float(dtype) ? 16 : 32;
  if (is_restricted_float(dtype) || bit_width(dtype) < least_bits ||
      (is_float(dtype) && !has_floats)) {
    const std::string_view floats =
        how == Combine::add ? " or of floats of 16 bits or more" : ", float32 or float64";
    fail_type("This atomic needs an array of 32- or 64-bit integers{}, but got one of {}",
              has_floats ? floats : "", name(dtype));
  }
}

Elements advanced_elements(Builder& builder, const Operand& array,
                           const std::vector<AxisIndex>& axes) {
  require_index_for_each_axis(array, axes.size());
  if (array.rank() < 2)
    fail_type("Advanced indexing needs two axes or more; use gather or scatter");
  const auto tiles =
      std::ranges::count_if(axes, [](const AxisIndex& axis) { return !axis.length; });
  if (tiles != 1) {
    fail_type("Exactly one index must be a tile and the others Slices, but {} are tiles", tiles);
  }
  Elements elements{array};
  for (const auto& [index, length] : axes) {
    if (!length && index.rank() != 1) {
      fail_type("The index tile must be 1-D, but is {}", describe(index));
    }
    Operand line = index;
    if (length) {
      require_integer_scalar(index, "the start of a Slice");
      line =
          run_of_indices(builder, convert_exactly(builder, index, array.type.index_dtype), *length);
    }
    elements.indices.push_back(along_axis(builder, line, elements.indices.size(), axes.size()));
  }
  return elements;
}

Operand with_long_indices(Builder& builder, const Operand& array) {
  Operands shape;
  Operands strides;
  for (int axis = 0; axis < array.rank(); ++axis) {
    shape.push_back(convert(builder, extent(builder, array, axis), DType::int64));
    strides.push_back(convert(builder, stride(builder, array, axis), DType::int64));
  }
  return strided_view(builder, array, shape, strides, false);
}

}  // namespace

Tiling complete_tiling(const Operand& array, const Tiling& tiling) {
  require_array(array);
  check_shape(tiling.shape);
  const int rank = array.rank();
  if (!tiling.shape.empty() && std::ssize(tiling.shape) != rank) {
    fail_type("The array has {} axes, but the tile's shape is {}", rank, describe(tiling.shape));
  }
  Tiling complete{tiling.shape.empty() ? Shape(rank, 1) : tiling.shape, Axes(rank), tiling.steps};
  std::iota(complete.order->begin(), complete.order->end(), 0);
  if (tiling.order) complete.order = permutation(*tiling.order, rank);
  if (!tiling.steps) complete.steps = complete.shape;
  if (std::ssize(*complete.steps) != rank ||
      std::ranges::any_of(*complete.steps, [](std::int64_t step) { return step <= 0; })) {
    fail_type("Expected a positive step for each of {} axes, but got {}", rank,
              describe(*complete.steps));
  }
  return complete;
}

Operand num_tiles(Builder& builder, const Operand& array, const Tiling& tiling, std::int64_t axis) {
  const Tiling complete = complete_tiling(array, tiling);
  const int k = normalise_axis(axis, array.rank());
  const Operand count =
      binary(builder, OpCode::ceildiv, extent(builder, array, (*complete.order)[k]),
             Operand::loose_integer((*complete.steps)[k]));
  return convert(builder, count, DType::int32);
}

Operand load(Builder& builder, const Operand& array, const Tiling& tiling, const Operands& index,
             const Access& access) {
  const Tiling complete = complete_tiling(array, tiling);
  padding_value(access.padding, array.dtype());
  Shape shape;
  for (const std::int64_t k : tile_axes(complete)) shape.push_back(complete.shape[k]);
  const Operand tile =
      builder.emit(OpCode::load, tile_origin(builder, array, complete, index),
                   Type::tile(array.dtype(), shape), access_attributes(OpCode::load, access));
  if (tiling.shape.empty()) return with_shape(builder, tile, {});
  return permute(builder, tile, *complete.order);
}

void store(Builder& builder, const Operand& array, const Tiling& tiling, const Operands& index,
           const Operand& tile, const Access& access) {
  const Tiling complete = complete_tiling(array, tiling);
  const Operand cast = cast_implicitly(builder, tile, array.dtype(), "the stored tile");
  Operands operands = tile_origin(builder, array, complete, index);
  operands.push_back(in_array_order(builder, cast, complete));
  builder.add(OpCode::store, operands, {}, access_attributes(OpCode::store, access));
}

void copy(Builder& builder, const Operand& target, const Operands& target_index,
          const Operand& source, const Operands& source_index, const Shape& shape) {
  const Tiling from = complete_tiling(source, {shape});
  const Tiling to = complete_tiling(target, {shape});
  if (target.dtype() != source.dtype())
    fail_type("copy() cannot convert {} to {}", name(source.dtype()), name(target.dtype()));
  // Only one element can go between arrays of any two ranks.
  if (shape.empty()) {
    return store(builder, target, {}, target_index,
                 load(builder, source, {}, source_index, {.padding = Padding::zero}));
  }
  padding_value(Padding::zero, source.dtype());
  Operands operands = tile_origin(builder, target, to, target_index);
  std::ranges::copy(tile_origin(builder, source, from, source_index), std::back_inserter(operands));
  builder.add(OpCode::copy, operands, {}, {{Attr::shape, AttrValue(shape)}});
}

void copy_array(Builder& builder, const Operand& target, const Operand& source,
                const std::optional<Operand>& rows) {
  require_array(target);
  require_array(source);
  if (target.dtype() != source.dtype() || target.rank() != source.rank() || target.rank() == 0 ||
      multicast_of(source.value) != nullptr)
    fail_type("A transfer cannot copy {} to {}", describe(source), describe(target));
  if (target.type != source.type)
    return copy_array(builder, with_long_indices(builder, target),
                      with_long_indices(builder, source), rows);
  if (!rows) {
    builder.add(OpCode::copy_array, {target, source});
    return;
  }
  if (target.rank() != 2) fail_type("Only a matrix has rows to choose, not {}", describe(source));
  if (!rows->type.is_array() || rows->rank() != 1 || rows->dtype() != DType::int32)
    fail_type("The rows must be a 1-D array of int32, but are {}", describe(*rows));
  builder.add(OpCode::copy_array, {target, source, *rows});
}

void atomic_store(Builder& builder, Combine how, const Operand& array, const Tiling& tiling,
                  const Operands& index, const Operand& tile) {
  const Tiling complete = complete_tiling(array, tiling);
  const Operands origin = tile_origin(builder, array, complete, index);
  const Axes axes = tile_axes(complete);
  Elements elements{array};
  for (std::size_t axis = 0; axis < axes.size(); ++axis) {
    const Operand line = run_of_indices(builder, origin[axis + 1], complete.shape[axes[axis]]);
    elements.indices.push_back(along_axis(builder, line, axis, axes.size()));
  }
  atomic(builder, how, elements, tile.loose ? tile : in_array_order(builder, tile, complete),
         {.order = Order::relaxed, .scope = Scope::device});
}

Operand gather(Builder& builder, const Elements& elements, const Operand& padding,
               const Access& access) {
  Operands operands = element_operands(builder, elements);
  append_data(builder, operands, padding, "the padding value");
  return builder.emit(OpCode::gather, operands, operands.back().type,
                      access_attributes(OpCode::gather, access));
}

void scatter(Builder& builder, const Elements& elements, const Operand& value,
             const Access& access) {
  Operands operands = element_operands(builder, elements);
  append_data(builder, operands, value, "the stored value");
  builder.add(OpCode::scatter, operands, {}, access_attributes(OpCode::scatter, access));
}

Operand atomic(Builder& builder, Combine how, const Elements& elements, const Operand& update,
               const Access& access) {
  Operands operands = element_operands(builder, elements);
  const DType dtype = elements.array.dtype();
  check_atomic_dtype(how, dtype);
  const bool bitwise = how == Combine::bit_and || how == Combine::bit_or || how == Combine::bit_xor;
  if (bitwise && update.dtype() != dtype) {
    fail_type("A bitwise atomic needs an update of exactly the array's {}, but got {}", name(dtype),
              name(update.dtype()));
  }
  append_data(builder, operands, update, "the update");
  Attributes attrs = access_attributes(OpCode::atomic, access);
  attrs.set({Attr::combine, how});
  return builder.emit(OpCode::atomic, operands, operands.back().type, std::move(attrs));
}

Operand atomic_cas(Builder& builder, const Elements& elements, const Operand& expected,
                   const Operand& desired, const Access& access) {
  Operands operands = element_operands(builder, elements);
  check_atomic_dtype(Combine::set, elements.array.dtype());
  append_data(builder, operands, expected, "the expected value");
  append_data(builder, operands, desired, "the desired value");
  return builder.emit(OpCode::atomic_cas, operands, operands.back().type,
                      access_attributes(OpCode::atomic_cas, access));
}

Operand load_advanced(Builder& builder, const Operand& array, const std::vector<AxisIndex>& axes,
                      const Access& access) {
  const Elements elements = advanced_elements(builder, array, axes);
  return gather(builder, elements, padding_value(access.padding, array.dtype()), access);
}

void store_advanced(Builder& builder, const Operand& array, const std::vector<AxisIndex>& axes,
                    const Operand& tile, const Access& access) {
  const Elements elements = advanced_elements(builder, array, axes);
  Shape shape;
  for (const Operand& index : elements.indices) shape.push_back(index.type.size());
  if (tile.shape() != shape) {
    fail_type("The indices name a tile of shape {}, but got {}", describe(shape), describe(tile));
  }
  scatter(builder, elements, tile, access);
}

}  // namespace tilewire::ir::build
