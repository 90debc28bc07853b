#pragma once

#include <cstddef>
#include <cstdint>
#include <ranges>
#include <type_traits>
#include <vector>

#include "tilewire/dtype.h"
#include "tilewire/place.h"

namespace tilewire {

using Shape = std::vector<std::int64_t>;

template <class T>
concept Number = std::is_arithmetic_v<T> && sizeof(T) <= sizeof(std::int64_t);

template <Number T>
constexpr DType dtype_of() {
  if (std::is_same_v<T, bool>) return DType::bool_;
  if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? DType::float32 : DType::float64;
  const int width = sizeof(T) == 1 ? 0 : sizeof(T) == 2 ? 1 : sizeof(T) == 4 ? 2 : 3;
  return static_cast<DType>(static_cast<int>(std::is_signed_v<T> ? DType::int8 : DType::uint8) +
                            width);
}

/// Strided memory that someone else owns, on the host or on a GPU.
class ArrayRef {
 public:
  /// `strides` count elements. Left out, they are row-major.
  ArrayRef(void* data, DType dtype, Shape shape, Device device = {}, Shape strides = {});
  /// A launch that writes to it is refused.
  ArrayRef(const void* data, DType dtype, Shape shape, Device device = {}, Shape strides = {});

  /// A vector, an array or a span of numbers on the host: as one axis, or in a shape of its size.
  template <std::ranges::contiguous_range Values>
  requires Number<std::ranges::range_value_t<Values>> ArrayRef(Values& values, Shape shape = {})
      : ArrayRef(std::ranges::data(values), dtype_of<std::ranges::range_value_t<Values>>(),
                 shape_of_size(std::move(shape), std::ssize(values))) {}

  /// `tensor` is a `DLTensor`, from whichever copy of dlpack.h the program has.
  template <class Tensor>
  static ArrayRef from_dlpack(const Tensor& tensor) {
    return {static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
            dlpack_dtype(tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes),
            {tensor.shape, tensor.shape + tensor.ndim},
            dlpack_device(tensor.device.device_type, tensor.device.device_id),
            tensor.strides ? Shape(tensor.strides, tensor.strides + tensor.ndim) : Shape()};
  }

  [[nodiscard]] void* data() const { return data_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] const Shape& strides() const { return strides_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] bool is_read_only() const { return read_only_; }
  [[nodiscard]] std::int64_t size() const;

  /// Views of the same memory. One of a symmetric array is symmetric.
  [[nodiscard]] ArrayRef slice(int axis, std::int64_t start, std::int64_t stop) const;
  [[nodiscard]] ArrayRef transposed() const;

 private:
  static Shape shape_of_size(Shape shape, std::int64_t size);
  static DType dlpack_dtype(int code, int bits, int lanes);
  static Device dlpack_device(int type, int ordinal);

  void* data_;
  DType dtype_;
  Shape shape_;
  Shape strides_;
  Device device_;
  bool read_only_ = false;
};

}  // namespace tilewire
