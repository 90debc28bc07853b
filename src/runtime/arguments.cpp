#include "runtime/arguments.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "support/format.h"

namespace tilewire::runtime {
namespace {

constexpr std::int64_t kAlignment = 16;  // bytes; that of `ir::ArrayFacts`

enum KeyTag : std::int64_t { kScalar, kArray, kList, kTeam };

[[noreturn]] void refuse(const std::string& message) {
  throw Error(ErrorKind::argument_value, message);
}

bool has(std::uint32_t mask, std::size_t axis) { return (mask >> axis & 1) != 0; }

std::uint32_t axis_mask(const std::vector<int>& axes, int rank, const char* option) {
  std::uint32_t mask = 0;
  for (const int given : axes) {
    const int axis = given < 0 ? given + rank : given;
    if (axis < 0 || axis >= rank) {
      refuse(format("{} names axis {}, but the array has rank {}", option, given, rank));
    }
    if (has(mask, axis)) refuse(format("{} names axis {} twice", option, axis));
    mask |= 1U << axis;
  }
  return mask;
}

void check_fits_int32(std::span<const std::int64_t> numbers, const char* what) {
  for (std::size_t axis = 0; axis < numbers.size(); ++axis) {
    if (std::in_range<std::int32_t>(numbers[axis])) continue;
    throw Error(ErrorKind::argument_overflow,
                format("the {} {} of axis {} does not fit int32; annotate the parameter with "
                       "ct.IndexedWithInt64",
                       what, numbers[axis], axis));
  }
}

bool is_aligned_stride(std::int64_t stride, std::int64_t width) {
  return stride > 0 && static_cast<std::uint64_t>(stride) * width % kAlignment == 0;
}

/// No address depends on the stride of an axis with one element, or on any stride of an empty
/// array, and libraries put all sorts there. This gives each the value that it would likely have in
/// a larger array, so that a batch of one runs the kernel that was compiled for many.
void settle_free_strides(std::span<const std::int64_t> shape, std::span<std::int64_t> strides,
                         std::uint32_t fixed, bool empty, std::int64_t width) {
  const std::size_t rank = shape.size();
  for (std::size_t axis = rank; axis-- > 0;) {
    if ((shape[axis] > 1 && !empty) || has(fixed, axis)) continue;
    std::int64_t& stride = strides[axis];
    if (axis + 1 == rank) {
      const bool column_major = rank > 1 && strides[axis - 1] == 1;
      if (!column_major || !is_aligned_stride(stride, width)) stride = 1;
    } else if (!is_aligned_stride(stride, width) && (stride != 1 || strides[rank - 1] == 1)) {
      std::int32_t packed = 0;
      const std::int64_t inner = std::max<std::int64_t>(shape[axis + 1], 1);
      if (!__builtin_mul_overflow(strides[axis + 1], inner, &packed)) stride = packed;
    }
  }
}

void check_same_static_values(std::span<const std::int64_t> first,
                              std::span<const std::int64_t> other, std::uint32_t mask,
                              const char* what) {
  for (std::size_t axis = 0; axis < first.size(); ++axis) {
    if (!has(mask, axis) || first[axis] == other[axis]) continue;
    refuse(format("the {} of axis {} is static, but the list holds both {} and {}", what, axis,
                  first[axis], other[axis]));
  }
}

}  // namespace

ArraySignature Arguments::bind(const ArrayView& view, const ArrayOptions& options) {
  const int rank = static_cast<int>(view.shape.size());
  if (rank > ir::kMaxRank) refuse(format("its rank is {}; the limit is {}", rank, ir::kMaxRank));
  if (device_ && *device_ != view.device) {
    refuse(format("it is on {}, but an earlier array is on {}; a launch runs on one device",
                  view.device.name(), device_->name()));
  }
  device_ = view.device;
  if (options.index_dtype == DType::int32) {
    check_fits_int32(view.shape, "extent");
    check_fits_int32(view.strides, "stride");
  }

  ArraySignature bound{
      .dtype = view.dtype,
      .static_shape = axis_mask(options.static_shape_axes, rank, "static_shape_dims"),
      .static_strides = axis_mask(options.static_stride_axes, rank, "static_stride_dims")};
  auto* numbers = std::pmr::polymorphic_allocator<std::int64_t>(&arena_).allocate(2 * rank);
  const std::span shape(numbers, rank);
  const std::span strides(numbers + rank, rank);
  std::ranges::copy(view.shape, shape.begin());
  std::ranges::copy(view.strides, strides.begin());

  const std::int64_t width = byte_width(view.dtype);
  const bool empty = std::ranges::count(shape, 0) > 0;
  auto address = reinterpret_cast<std::uintptr_t>(view.data);
  if (empty) address -= address % kAlignment;
  if (address % width != 0) {
    refuse(format("its address is not a multiple of its {}-byte elements; pass a copy", width));
  }
  settle_free_strides(shape, strides, bound.static_strides, empty, width);

  bound.example = {reinterpret_cast<void*>(address), shape, strides};
  bound.facts.is_restrict = options.is_restrict;
  bound.facts.aligned = address % kAlignment == 0;
  for (int axis = 0; axis < rank; ++axis) {
    if (strides[axis] == 1) bound.facts.unit_strides |= 1U << axis;
    if (is_aligned_stride(strides[axis], width)) bound.facts.aligned_strides |= 1U << axis;
  }
  return bound;
}

void Arguments::add_to_key(const ArraySignature& signature, bool is_list) {
  const ir::ArrayArgument& array = signature.example;
  const ir::ArrayFacts& facts = signature.facts;
  key_.push_back((is_list ? kList : kArray) | static_cast<std::int64_t>(signature.dtype) << 8 |
                 std::ssize(array.shape) << 16 | std::int64_t{facts.aligned} << 24);
  key_.push_back(
      static_cast<std::int64_t>(std::uint64_t{facts.unit_strides} << 32 | facts.aligned_strides));
  for (std::size_t axis = 0; axis < array.shape.size(); ++axis) {
    if (has(signature.static_shape, axis)) key_.push_back(array.shape[axis]);
    if (has(signature.static_strides, axis)) key_.push_back(array.strides[axis]);
  }
}

void Arguments::add_scalar(DType dtype, std::uint64_t bits) {
  key_.push_back(kScalar | static_cast<std::int64_t>(dtype) << 8);
  values_.push_back({.scalar = bits});
  read_only_.push_back(false);
}

void Arguments::add_team(const ir::Team& team) {
  key_.push_back(kTeam | std::int64_t{team.size} << 8);
  values_.push_back({.team = &team});
  read_only_.push_back(false);
}

ArraySignature Arguments::add_array(const ArrayView& view, const ArrayOptions& options) {
  const ArraySignature signature = bind(view, options);
  add_to_key(signature, false);
  values_.push_back({.array = signature.example});
  read_only_.push_back(view.read_only);
  return signature;
}

ArraySignature Arguments::add_list(std::span<const ArrayView> views, const ArrayOptions& options) {
  if (views.empty()) {
    throw Error(ErrorKind::argument_type, "a list needs at least one array, to give its type");
  }
  auto* arrays = std::pmr::polymorphic_allocator<ir::ArrayArgument>(&arena_).allocate(views.size());
  ArraySignature shared;
  for (std::size_t i = 0; i < views.size(); ++i) {
    const ArrayView& view = views[i];
    if (view.dtype != views[0].dtype || view.shape.size() != views[0].shape.size()) {
      throw Error(
          ErrorKind::argument_type,
          format("a list's arrays must have one dtype and rank, but item 0 is {} of rank {} "
                 "and item {} is {} of rank {}",
                 name(views[0].dtype), views[0].shape.size(), i, name(view.dtype),
                 view.shape.size()));
    }
    const ArraySignature item = bind(view, options);
    if (i == 0) shared = item;
    check_same_static_values(shared.example.shape, item.example.shape, item.static_shape, "extent");
    check_same_static_values(shared.example.strides, item.example.strides, item.static_strides,
                             "stride");
    shared.facts.aligned &= item.facts.aligned;
    shared.facts.unit_strides &= item.facts.unit_strides;
    shared.facts.aligned_strides &= item.facts.aligned_strides;
    std::construct_at(arrays + i, item.example);
  }
  add_to_key(shared, true);
  values_.push_back({.list = {arrays, views.size()}});
  read_only_.push_back(std::ranges::any_of(views, &ArrayView::read_only));
  return shared;
}

std::span<ir::ArrayArgument> Arguments::arrays_of(std::size_t parameter) {
  ir::Argument& value = values_[parameter];
  if (value.list.empty()) return {&value.array, 1};
  return {const_cast<ir::ArrayArgument*>(value.list.data()), value.list.size()};  // from our arena
}

}  // namespace tilewire::runtime
