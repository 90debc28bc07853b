#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <memory_resource>
#include <optional>
#include <vector>

#include "support/array_view.h"

namespace tilewire::python {

/// `_core.Array`: a strided array that Tilewire describes itself, such as a symmetric one.
struct Array {
  std::byte* data = nullptr;
  DType dtype{};
  Device device;
  bool read_only = false;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
  std::shared_ptr<const void> owner;  // null where the memory is someone else's

  [[nodiscard]] ArrayView view() const { return {data, dtype, device, read_only, shape, strides}; }
};

/// Reads the arrays of any library, without copying them. What it returns lasts as long as it does.
class ArrayReader {
 public:
  explicit ArrayReader(std::pmr::memory_resource* arena) : arena_(arena), kept_(arena) {}

  /// Nothing if `object` is no array. Throws for an array that no kernel can take.
  std::optional<ArrayView> read(nanobind::handle object);

 private:
  std::optional<ArrayView> read_memory(nanobind::handle object);
  ArrayView read_numpy(nanobind::handle object);
  ArrayView read_capsule(nanobind::handle capsule);
  ArrayView read_tensor(const void* dl_tensor);
  std::span<std::int64_t> allocate(int count);

  std::pmr::memory_resource* arena_;
  std::pmr::vector<nanobind::object> kept_;
};

/// The torch tensor that `object` is, or is a registered view of; null if there is none. It lasts
/// as long as `object` does.
nanobind::handle torch_tensor_behind(nanobind::handle object);

/// A function of `tilewire._interop`, where the slow and rare cases are.
nanobind::object interop(const char* name);

}  // namespace tilewire::python
