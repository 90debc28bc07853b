#include "arrays.h"

#include <dlpack/dlpack.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <unordered_map>

#include "driver/library.h"
#include "support/dlpack_types.h"
#include "support/format.h"
#include "support/overlap.h"
#include "tilewire/error.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace tilewire::python {
namespace {

void fill_row_major(std::span<const std::int64_t> shape, std::span<std::int64_t> strides) {
  std::int64_t stride = 1;
  for (std::size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) strides[axis] = stride;
}

/// What NumPy's `__array_struct__` points to. Unlike a buffer or DLPack, it serves every dtype.
struct NumpyInterface {
  static constexpr int kWriteable = 0x400;

  int two;
  int rank;
  char kind;
  int element_bytes;
  int flags;
  Py_intptr_t* shape;
  Py_intptr_t* stride_bytes;
  void* data;
};

/// Remembers an answer for each Python object. It keeps them alive, so that no address is reused.
template <class Answer>
class ObjectCache {
 public:
  template <class Compute>
  Answer get(nb::handle object, Compute compute) {
    // A launch asks several times of each argument, and most are of one type.
    if (last_ == nullptr || last_->first != object.ptr()) {
      const auto found = answers_.find(object.ptr());
      last_ = found != answers_.end() ? &*found : nullptr;
    }
    if (last_ != nullptr) return last_->second;
    const Answer answer = compute();
    if (answers_.size() < kLimit && answers_.emplace(object.ptr(), answer).second) object.inc_ref();
    return answer;
  }

 private:
  static constexpr std::size_t kLimit = 1024;
  std::unordered_map<PyObject*, Answer> answers_;  // guarded by the GIL
  const std::pair<PyObject* const, Answer>* last_ = nullptr;
};

/// How objects of one type are read.
struct Protocol {
  enum class Kind : std::uint8_t { ours, numpy, exchange, other } kind;
  DLPackDLTensorFromPyObjectNoSync exchange = nullptr;
  bool is_torch = false;
  bool has_tensor = false;  // one of ours, whose `_tensor` owns the memory
};

/// Throws the pending Python exception as ours. After its first line, torch's has a C++ stack.
[[noreturn]] void refuse_export() {
  const std::string reason = nb::str(nb::python_error().value()).c_str();
  throw Error(ErrorKind::argument_value,
              "its memory cannot be shared: " + reason.substr(0, reason.find('\n')));
}

Protocol find_protocol(nb::handle object) {
  if (nb::isinstance<Array>(object)) {
    return {.kind = Protocol::Kind::ours, .has_tensor = nb::hasattr(object, "_tensor")};
  }
  if (nb::cast<bool>(interop("is_numpy_array")(object))) return {Protocol::Kind::numpy};
  const bool is_torch = nb::cast<bool>(interop("is_torch_tensor")(object));
  const nb::object table = nb::getattr(object.type(), "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(table.ptr(), "dlpack_exchange_api")) {
    const auto* api = static_cast<const DLPackExchangeAPI*>(
        PyCapsule_GetPointer(table.ptr(), "dlpack_exchange_api"));
    if (api->header.version.major == DLPACK_MAJOR_VERSION && api->dltensor_from_py_object_no_sync) {
      return {Protocol::Kind::exchange, api->dltensor_from_py_object_no_sync, is_torch};
    }
  }
  return {Protocol::Kind::other, nullptr, is_torch};
}

Protocol protocol_of(nb::handle object) {
  static ObjectCache<Protocol> protocols;
  return protocols.get(object.type(), [&] { return find_protocol(object); });
}

/// Refuses what torch exports through DLPack although its memory does not hold its values.
void check_torch_tensor(nb::handle tensor, const ArrayView& view) {
  // The conjugate bit needs no test, since no kernel takes a complex dtype.
  static const nb::handle is_neg = interop("torch_is_neg")().release();
  if (is_neg(tensor).is(Py_True)) {
    throw Error(ErrorKind::argument_value,
                "it is a lazily negated view, whose memory holds the opposite of its values; pass "
                "its resolve_neg()");
  }
  // A view of a tensor with no storage, such as a fake one, has its offset as its address. Real
  // memory is seldom so low, which spares a launch the call.
  constexpr std::uintptr_t kLowAddresses = std::uintptr_t{1} << 40;
  const auto address = reinterpret_cast<std::uintptr_t>(view.data);
  if (address < kLowAddresses && std::ranges::count(view.shape, 0) == 0 &&
      address ==
          nb::cast<std::uintptr_t>(tensor.attr("storage_offset")()) * byte_width(view.dtype)) {
    throw Error(ErrorKind::argument_value, "it has elements but no memory");
  }
}

template <class Managed>
constexpr const char* kCapsuleName =
    std::is_same_v<Managed, DLManagedTensor> ? "dltensor" : "dltensor_versioned";

template <class Managed>
Managed* managed_in(nb::handle capsule) {
  if (!PyCapsule_IsValid(capsule.ptr(), kCapsuleName<Managed>)) return nullptr;
  return static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), kCapsuleName<Managed>));
}

template <class Managed>
nb::object export_dlpack(const Array& source) {
  struct Export {
    Managed managed{};
    Array array;
  };
  const std::optional<DLDataType> described = to_dlpack(source.dtype);
  if (!described) {
    throw nb::buffer_error(
        format("DLPack cannot describe arrays of {}", name(source.dtype)).c_str());
  }
  const DLDataType dtype = *described;
  auto* exported = new Export{.array = source};
  Array& array = exported->array;
  Managed& managed = exported->managed;
  if constexpr (std::is_same_v<Managed, DLManagedTensorVersioned>) managed.version = {1, 1};
  managed.manager_ctx = exported;
  managed.deleter = [](Managed* self) { delete static_cast<Export*>(self->manager_ctx); };
  managed.dl_tensor = {
      .data = array.data,
      .device = {array.device.is_gpu() ? kDLCUDA : kDLCPU, std::max(array.device.gpu, 0)},
      .ndim = static_cast<int>(array.shape.size()),
      .dtype = dtype,
      .shape = array.shape.data(),
      .strides = array.strides.data()};
  // A consumer renames the capsule, and then calls the deleter itself.
  return nb::steal(PyCapsule_New(&managed, kCapsuleName<Managed>, [](PyObject* capsule) {
    if (Managed* unused = managed_in<Managed>(capsule)) unused->deleter(unused);
  }));
}

Array copy_description(const ArrayView& view) {
  return {view.data,
          view.dtype,
          view.device,
          view.read_only,
          {view.shape.begin(), view.shape.end()},
          {view.strides.begin(), view.strides.end()}};
}

int gpu_holding(std::uintptr_t address) {
  int ordinal = 0;
  driver::cuda().pointer_attribute(&ordinal, driver::PointerAttribute::device_ordinal,
                                   reinterpret_cast<void*>(address));
  return ordinal;
}

}  // namespace

nb::handle torch_tensor_behind(nb::handle object) {
  const Protocol protocol = protocol_of(object);
  if (protocol.has_tensor) return nb::getattr(object, "_tensor");
  return protocol.is_torch ? object : nb::handle();
}

nb::object interop(const char* name) {
  static const nb::handle module = nb::module_::import_("tilewire._interop").release();
  return module.attr(name);
}

std::span<std::int64_t> ArrayReader::allocate(int count) {
  return {std::pmr::polymorphic_allocator<std::int64_t>(arena_).allocate(count),
          static_cast<std::size_t>(count)};
}

ArrayView ArrayReader::read_tensor(const void* dl_tensor) {
  const auto& tensor = *static_cast<const DLTensor*>(dl_tensor);
  const std::span shape = allocate(tensor.ndim);
  const std::span strides = allocate(tensor.ndim);
  std::copy_n(tensor.shape, tensor.ndim, shape.begin());
  if (tensor.strides) {
    std::copy_n(tensor.strides, tensor.ndim, strides.begin());
  } else {
    fill_row_major(shape, strides);
  }
  if (!tensor.data && std::ranges::count(shape, 0) == 0) {
    throw Error(ErrorKind::argument_value, "it has elements but no memory");
  }
  return {static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
          from_dlpack(tensor.dtype),
          from_dlpack(tensor.device),
          false,
          shape,
          strides};
}

ArrayView ArrayReader::read_capsule(nb::handle capsule) {
  if (const auto* managed = managed_in<DLManagedTensor>(capsule)) {
    return read_tensor(&managed->dl_tensor);
  }
  const auto* managed = managed_in<DLManagedTensorVersioned>(capsule);
  if (!managed || managed->version.major != DLPACK_MAJOR_VERSION) {
    throw Error(ErrorKind::argument_type, "its __dlpack__ did not return a DLPack 1 capsule");
  }
  ArrayView view = read_tensor(&managed->dl_tensor);
  // What is written to a copy would be lost.
  view.read_only = managed->flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED);
  return view;
}

ArrayView ArrayReader::read_numpy(nb::handle object) {
  static ObjectCache<DType> dtypes;
  static const nb::handle dtype_name = PyUnicode_InternFromString("dtype");
  static const nb::handle struct_name = PyUnicode_InternFromString("__array_struct__");
  const nb::object numpy_dtype = nb::getattr(object, dtype_name);
  const DType dtype =
      dtypes.get(numpy_dtype, [&] { return nb::cast<DType>(interop("dtype_of")(numpy_dtype)); });

  const nb::object capsule = nb::getattr(object, struct_name);
  const auto* array = static_cast<NumpyInterface*>(PyCapsule_GetPointer(capsule.ptr(), nullptr));
  if (!array) throw nb::python_error();
  const std::span shape = allocate(array->rank);
  const std::span strides = allocate(array->rank);
  for (int axis = 0; axis < array->rank; ++axis) {
    shape[axis] = array->shape[axis];
    strides[axis] = array->stride_bytes[axis] / array->element_bytes;
    if (shape[axis] > 1 && array->stride_bytes[axis] % array->element_bytes != 0) {
      throw Error(
          ErrorKind::argument_value,
          format("the stride of axis {} is not a whole number of elements; pass a copy", axis));
    }
  }
  return {static_cast<std::byte*>(array->data),
          dtype,
          Device{},
          (array->flags & NumpyInterface::kWriteable) == 0,
          shape,
          strides};
}

std::optional<ArrayView> ArrayReader::read(nb::handle object) {
  const std::optional<ArrayView> view = read_memory(object);
  if (view && protocol_of(object).is_torch) check_torch_tensor(object, *view);
  return view;
}

std::optional<ArrayView> ArrayReader::read_memory(nb::handle object) {
  const Protocol protocol = protocol_of(object);
  switch (protocol.kind) {
    case Protocol::Kind::ours: return nb::cast<const Array&>(object).view();
    case Protocol::Kind::numpy: return read_numpy(object);
    case Protocol::Kind::exchange: {
      DLTensor tensor{};
      if (protocol.exchange(object.ptr(), &tensor) != 0) refuse_export();
      return read_tensor(&tensor);
    }
    case Protocol::Kind::other: break;
  }
  const nb::handle exported = kept_.emplace_back(interop("export_array")(object));
  if (exported.is_none()) return std::nullopt;
  if (nb::isinstance<Array>(exported)) return nb::cast<const Array&>(exported).view();
  return read_capsule(exported);
}

}  // namespace tilewire::python

void bind_arrays(nb::module_& module) {
  using namespace tilewire;
  using python::Array;
  using Numbers = std::vector<std::int64_t>;
  const auto as_tuple = [](const Numbers& numbers) {
    return nb::typed<nb::tuple, int, nb::ellipsis>(nb::tuple(nb::cast(numbers)));
  };

  nb::class_<Array>(module, "Array")
      .def(nb::init<const Array&>())
      .def(
          "__init__",
          [](Array* self, std::uintptr_t address, DType dtype, Numbers shape, Numbers strides,
             std::optional<int> gpu, bool read_only) {
            if (shape.size() != strides.size()) throw nb::value_error("one stride for each axis");
            new (self) Array{reinterpret_cast<std::byte*>(address),
                             dtype,
                             {gpu.value_or(-1)},
                             read_only,
                             std::move(shape),
                             std::move(strides)};
          },
          "address"_a, "dtype"_a, "shape"_a, "strides"_a, "gpu"_a.none(), "read_only"_a)
      .def_ro("dtype", &Array::dtype)
      .def_prop_ro("shape", [=](const Array& self) { return as_tuple(self.shape); })
      .def_prop_ro("strides", [=](const Array& self) { return as_tuple(self.strides); })
      .def_ro("_read_only", &Array::read_only)
      .def_prop_ro("_address",
                   [](const Array& self) { return reinterpret_cast<std::uintptr_t>(self.data); })
      .def_prop_ro("_gpu",
                   [](const Array& self) {
                     return self.device.is_gpu() ? std::optional(self.device.gpu) : std::nullopt;
                   })
      .def("_view",
           [](Array self, std::int64_t offset, Numbers shape, Numbers strides) {
             self.data += offset * byte_width(self.dtype);
             self.shape = std::move(shape);
             self.strides = std::move(strides);
             return self;
           })
      .def("_capsule", [](const Array& self, bool versioned) {
        return versioned ? python::export_dlpack<DLManagedTensorVersioned>(self)
                         : python::export_dlpack<DLManagedTensor>(self);
      });

  module.def(
      "read_array",
      [](nb::handle object) -> std::optional<Array> {
        std::pmr::monotonic_buffer_resource arena;
        python::ArrayReader reader(&arena);
        const std::optional<ArrayView> view = reader.read(object);
        return view ? std::optional(python::copy_description(*view)) : std::nullopt;
      },
      "object"_a.none(), "Describes any library's array, and does not keep it alive.");
  module.def("may_overlap",
             [](const Array& a, const Array& b) { return may_overlap(a.view(), b.view()); });
  module.def("may_overlap_itself",
             [](const Array& array) { return may_overlap_itself(array.view()); });
  module.def("gpu_holding", &python::gpu_holding);
}
