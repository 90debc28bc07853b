#include "tilewire/array_ref.h"

#include <algorithm>

#include "support/dlpack_types.h"
#include "support/format.h"
#include "tilewire/error.h"

namespace tilewire {
namespace {

[[noreturn]] void refuse(const std::string& message) {
  throw Error(ErrorKind::argument_value, message);
}

Shape row_major_strides(const Shape& shape) {
  constexpr std::int64_t kMostElements = std::int64_t{1} << 58;
  Shape strides(shape.size());
  std::int64_t stride = 1;
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    if (shape[axis] < 0 || shape[axis] > kMostElements / stride) {
      refuse(format("An array cannot have the shape ({})", join(shape)));
    }
    stride *= std::max<std::int64_t>(shape[axis], 1);
  }
  return strides;
}

std::int64_t product_of(const Shape& shape) {
  return shape.empty()                      ? 1
         : std::ranges::count(shape, 0) > 0 ? 0
                                            : row_major_strides(shape)[0] * shape[0];
}

}  // namespace

ArrayRef::ArrayRef(void* data, DType dtype, Shape shape, Device device, Shape strides)
    : data_(data),
      dtype_(dtype),
      shape_(std::move(shape)),
      strides_(row_major_strides(shape_)),
      device_(device) {
  if (bit_width(dtype) < 8) refuse(format("An array cannot hold {}; pass its bytes", name(dtype)));
  if (strides.empty()) return;
  if (strides.size() != shape_.size()) {
    refuse(format("The shape ({}) has no strides ({})", join(shape_), join(strides)));
  }
  strides_ = std::move(strides);
}

ArrayRef::ArrayRef(const void* data, DType dtype, Shape shape, Device device, Shape strides)
    : ArrayRef(const_cast<void*>(data), dtype, std::move(shape), device, std::move(strides)) {
  read_only_ = true;
}

std::int64_t ArrayRef::size() const { return product_of(shape_); }

ArrayRef ArrayRef::slice(int axis, std::int64_t start, std::int64_t stop) const {
  if (axis < 0 || axis >= std::ssize(shape_) || start < 0 || start > stop || stop > shape_[axis]) {
    refuse(format("{}:{} along axis {} is no part of the shape ({})", start, stop, axis,
                  join(shape_)));
  }
  ArrayRef view = *this;
  view.data_ = static_cast<std::byte*>(data_) + start * strides_[axis] * byte_width(dtype_);
  view.shape_[axis] = stop - start;
  return view;
}

ArrayRef ArrayRef::transposed() const {
  ArrayRef view = *this;
  std::ranges::reverse(view.shape_);
  std::ranges::reverse(view.strides_);
  return view;
}

Shape ArrayRef::shape_of_size(Shape shape, std::int64_t size) {
  if (shape.empty()) return {size};
  if (product_of(shape) != size)
    refuse(format("{} elements do not have the shape ({})", size, join(shape)));
  return shape;
}

DType ArrayRef::dlpack_dtype(int code, int bits, int lanes) {
  return tilewire::from_dlpack(DLDataType{static_cast<std::uint8_t>(code),
                                          static_cast<std::uint8_t>(bits),
                                          static_cast<std::uint16_t>(lanes)});
}

Device ArrayRef::dlpack_device(int type, int ordinal) {
  return tilewire::from_dlpack(DLDevice{static_cast<DLDeviceType>(type), ordinal});
}

}  // namespace tilewire
