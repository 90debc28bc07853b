#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <bit>
#include <memory_resource>

#include "arrays.h"
#include "support/overlap.h"
#include "tilewire/error.h"

namespace nb = nanobind;
using namespace nb::literals;

// The two steps of replaying a call of `tilewire.ops` that Python is too slow for.
namespace tilewire::python {
namespace {

/// The planner looks at no coarser alignment than a cache line's.
constexpr std::uintptr_t kAlignment = 128;
constexpr int kMaxNesting = 4;

enum Tag : std::int64_t { kNone, kBool, kInteger, kFloat, kTuple, kList, kArray, kObject };

/// All that the plan of a call may depend on: everything but where its arrays lie.
class CallKey {
 public:
  explicit CallKey(nb::handle is_array) : is_array_(is_array) {}

  /// False if no key can stand for `value`.
  bool add(nb::handle value, int depth = 0) {
    PyObject* object = value.ptr();
    std::int64_t integer = 0;
    if (value.is_none()) {
      words_.push_back(kNone);
    } else if (PyBool_Check(object)) {
      words_.insert(words_.end(), {kBool, object == Py_True});
    } else if (PyLong_CheckExact(object) && nb::try_cast(value, integer)) {
      words_.insert(words_.end(), {kInteger, integer});
    } else if (PyFloat_CheckExact(object)) {
      words_.insert(words_.end(), {kFloat, std::bit_cast<std::int64_t>(PyFloat_AsDouble(object))});
    } else if (PyTuple_CheckExact(object) || PyList_CheckExact(object)) {
      words_.insert(words_.end(), {PyTuple_CheckExact(object) ? kTuple : kList, Py_SIZE(object)});
      for (const nb::handle item : value) {
        if (depth == kMaxNesting || !add(item, depth + 1)) return false;
      }
    } else if (is_array_[value.type()].is(Py_True)) {
      return add_array(value);
    } else {
      words_.push_back(kObject);
      objects_.append(value);
    }
    return true;
  }

  nb::tuple finish() {
    add_overlaps();
    return nb::make_tuple(nb::bytes(words_.data(), words_.size() * sizeof(std::int64_t)), objects_,
                          arrays_, addresses_, requires_grad_);
  }

 private:
  struct Span {
    ByteRange bytes;
    std::int64_t index;
  };

  bool add_array(nb::handle value) {
    static const nb::handle requires_grad = PyUnicode_InternFromString("requires_grad");
    const std::optional<ArrayView> view = reader_.read(value);
    if (!view) return false;
    const auto address = reinterpret_cast<std::uintptr_t>(view->data);
    // `is_array` keeps the type alive, so no other takes its address.
    words_.insert(words_.end(),
                  {kArray, reinterpret_cast<std::intptr_t>(value.type().ptr()),
                   static_cast<std::int64_t>(view->dtype), view->device.gpu, view->read_only,
                   static_cast<std::int64_t>(address % kAlignment), std::ssize(view->shape)});
    words_.insert(words_.end(), view->shape.begin(), view->shape.end());
    words_.insert(words_.end(), view->strides.begin(), view->strides.end());
    spans_.push_back({byte_range(*view), std::ssize(spans_)});
    arrays_.append(value);
    addresses_.append(address);
    if (const nb::handle tensor = torch_tensor_behind(value))
      requires_grad_ = requires_grad_ || nb::getattr(tensor, requires_grad).is(Py_True);
    return true;
  }

  /// Arrays whose ranges meet must keep their distances, which decide whether they overlap.
  void add_overlaps() {
    std::ranges::sort(spans_, {}, [](const Span& x) { return std::pair(x.bytes.begin, x.index); });
    const Span* furthest = nullptr;
    for (const Span& span : spans_) {
      if (furthest != nullptr && span.bytes.begin < furthest->bytes.end) {
        const auto distance = static_cast<std::int64_t>(span.bytes.begin - furthest->bytes.begin);
        words_.insert(words_.end(), {span.index, furthest->index, distance});
      }
      if (furthest == nullptr || span.bytes.end > furthest->bytes.end) furthest = &span;
    }
  }

  nb::handle is_array_;
  std::array<std::byte, 4096> buffer_;
  std::pmr::monotonic_buffer_resource arena_{buffer_.data(), buffer_.size()};
  ArrayReader reader_{&arena_};
  std::pmr::vector<std::int64_t> words_{&arena_};
  std::pmr::vector<Span> spans_{&arena_};
  nb::list objects_;
  nb::list arrays_;
  nb::list addresses_;
  bool requires_grad_ = false;
};

/// Nothing for arguments that a kernel cannot take as they are. The operation then says why.
nb::object call_key(const nb::tuple& args, const nb::dict& keywords, nb::handle is_array) {
  try {
    CallKey key(is_array);
    if (!key.add(args)) return nb::none();
    for (const auto [name, value] : keywords) {
      if (!key.add(value)) return nb::none();
    }
    return key.finish();
  } catch (const Error&) {
    return nb::none();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return nb::none();
  }
}

/// Each of `views` is (array, base, offset in bytes). The bases are `addresses`, and then those of
/// the arrays in `allocated`.
void rebase(const nb::list& views, std::vector<std::uintptr_t> addresses,
            const nb::list& allocated) {
  std::array<std::byte, 512> buffer;
  std::pmr::monotonic_buffer_resource arena(buffer.data(), buffer.size());
  ArrayReader reader(&arena);
  for (const nb::handle array : allocated) {
    const std::optional<ArrayView> view = reader.read(array);
    if (!view) throw nb::type_error("expected an array");
    addresses.push_back(reinterpret_cast<std::uintptr_t>(view->data));
  }
  for (const nb::handle entry : views) {
    const auto view = nb::cast<nb::tuple>(entry);
    auto* base = reinterpret_cast<std::byte*>(addresses.at(nb::cast<std::size_t>(view[1])));
    nb::cast<Array&>(view[0]).data = base + nb::cast<std::int64_t>(view[2]);
  }
}

}  // namespace
}  // namespace tilewire::python

void bind_call_keys(nb::module_& module) {
  using namespace tilewire::python;

  module.def("call_key", &call_key, "args"_a, "keywords"_a, "is_array"_a,
             nb::sig("def call_key(args: tuple[object, ...], keywords: dict[str, object], "
                     "is_array: dict[type, bool]) -> tuple[bytes, list[object], list[object], "
                     "list[int], bool] | None"),
             "The key, the objects that it leaves out, the arrays, their addresses, and whether "
             "one requires grad.");
  module.def(
      "unowned",
      [](Array array) {
        array.owner = nullptr;
        return array;
      },
      "array"_a, "A description of the same memory that does not keep it alive.");
  module.def("rebase", &rebase, "views"_a, "addresses"_a, "allocated"_a,
             nb::sig("def rebase(views: list[tuple[Array, int, int]], addresses: list[int], "
                     "allocated: list[object]) -> None"));
}
