#include "binder.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <utility>

#include "errors.h"
#include "support/format.h"

namespace nb = nanobind;

namespace tilewire::python {
namespace {

constexpr int kMaxNesting = 64;

enum KeyTag : std::int64_t { kBool = -1, kInteger = -2, kFloat = -3, kNumbered = -4, kTuple = -5 };

template <class... Fields>
nb::object description(const char* class_name, const Fields&... fields) {
  return nb::module_::import_("tilewire._frontend.arguments").attr(class_name)(fields...);
}

nb::tuple static_values(std::span<const std::int64_t> values, std::uint32_t mask) {
  nb::list entries;
  for (std::size_t axis = 0; mask != 0 && axis < values.size(); ++axis) {
    entries.append(mask >> axis & 1 ? nb::cast(values[axis]) : nb::none());
  }
  return nb::tuple(entries);
}

nb::object describe(const runtime::ArraySignature& array, const runtime::ArrayOptions& options) {
  return description("ArrayArgument", array.dtype, array.example.shape.size(), options.index_dtype,
                     array.facts.aligned, array.facts.unit_strides, array.facts.aligned_strides,
                     static_values(array.example.shape, array.static_shape),
                     static_values(array.example.strides, array.static_strides),
                     array.facts.is_restrict);
}

runtime::ArrayOptions array_options(nb::handle rule, const char* field) {
  const nb::object annotation = rule.attr(field);
  return {nb::cast<DType>(annotation.attr("index_dtype")),
          nb::cast<std::vector<int>>(annotation.attr("static_shape_dims")),
          nb::cast<std::vector<int>>(annotation.attr("static_stride_dims")),
          nb::cast<bool>(rule.attr("restrict"))};
}

[[noreturn]] void refuse(const std::string& message) {
  throw Error(ErrorKind::argument_type, message);
}

bool is_symmetric_array(nb::handle value) {
  // The GIL guards it. An import may release that, which the guard of an initialiser must not see.
  static PyObject* type = nullptr;
  if (type == nullptr) {
    type = nb::getattr(nb::module_::import_("tilewire.comm"), "SymmetricArray").release().ptr();
  }
  return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(type)) != 0;
}

/// Turns the errors that Python code raised about a value into ours, which can name the argument.
[[noreturn]] void rethrow_about(const std::string& subject) {
  try {
    throw;
  } catch (const Error& error) {
    throw Error(error.kind(), subject + error.what());
  } catch (const nb::python_error& error) {
    const bool is_type = error.matches(PyExc_TypeError);
    if (!is_type && !error.matches(PyExc_ValueError)) throw;
    throw Error(is_type ? ErrorKind::argument_type : ErrorKind::argument_value,
                subject + nb::str(error.value()).c_str());
  }
}

}  // namespace

Rule::Rule(nb::handle rule)
    : constant(nb::cast<bool>(rule.attr("constant"))),
      integer_dtype(nb::cast<DType>(rule.attr("integer_dtype"))),
      array(array_options(rule, "array")),
      list_element(array_options(rule, "list_element")),
      has_items(!rule.attr("items").is_none()),
      repeats(nb::cast<bool>(rule.attr("repeats"))) {
  if (!has_items) return;
  for (const nb::handle item : rule.attr("items")) items.emplace_back(item);
}

Binder::Binder(nb::handle kernel, const Signature& signature, nb::handle values, bool describe)
    : kernel_(kernel), describe_(describe) {
  if (!PyTuple_Check(values.ptr())) {
    refuse(format("A kernel's arguments must be a tuple, not {}", class_of(values)));
  }
  const std::size_t count = Py_SIZE(values.ptr());
  if (count != signature.rules.size()) {
    refuse(format("{}({}) takes {} argument{}, but was given {}", signature.function,
                  join(signature.names), signature.rules.size(),
                  signature.rules.size() == 1 ? "" : "s", count));
  }
  if (describe) descriptions = nb::list();
  for (std::size_t i = 0; i < count; ++i) {
    try {
      const nb::object bound = bind(PyTuple_GetItem(values.ptr(), i), signature.rules[i], 0);
      if (describe) descriptions.attr("append")(bound);
    } catch (...) {
      rethrow_about(
          format("Invalid argument \"{}\" of {}(): ", signature.names[i], signature.function));
    }
  }
  if (describe) descriptions = nb::tuple(descriptions);
}

void Binder::bind_implicit(const nb::tuple& values) {
  for (const nb::handle value : kept_.emplace_back(values)) bind(value, Rule(), 0);
}

nb::object Binder::bind(nb::handle value, const Rule& rule, int depth) {
  PyObject* object = value.ptr();
  if (PyTuple_CheckExact(object)) {
    const nb::object items = bind_items(value, rule, depth);
    return describe_ ? description("TupleArgument", items) : items;
  }
  if (PyLong_Check(object) || PyFloat_Check(object)) {
    return rule.constant ? bind_constant(value) : bind_number(value, rule);
  }
  if (rule.constant) return bind_other(value, rule, depth);
  if (PyList_CheckExact(object)) return bind_list(value, rule.list_element);
  if (const std::optional<ArrayView> view = read_array(value)) {
    const runtime::ArraySignature array = arguments.add_array(*view, rule.array);
    return describe_ ? describe(array, rule.array) : nb::object();
  }
  return bind_other(value, rule, depth);
}

std::optional<ArrayView> Binder::read_array(nb::handle value) {
  if (const nb::handle tensor = torch_tensor_behind(value)) {
    tensors_.emplace_back(arguments.values().size(), tensor);
  }
  if (is_symmetric_array(value)) note_world_of(value);
  return reader_.read(value);
}

void Binder::note_world_of(nb::handle symmetric_array) {
  static const nb::handle world_attribute = PyUnicode_InternFromString("_world");
  const comm::Pe own = comm::current_pe();
  if (own.world != nullptr && of_arrays_ == own) return;
  auto* world = nb::cast<comm::World*>(nb::getattr(symmetric_array, world_attribute));
  if (world == own.world) {
    of_arrays_ = own;
  } else if (of_arrays_.world == nullptr && !world->closed()) {
    of_arrays_ = {world, nb::cast<int>(symmetric_array.attr("_pe"))};
  }
}

void Binder::note_writes(const passes::Usage& usage) const {
  if (tensors_.empty()) return;
  static const nb::handle increment_version = interop("torch_version_bump")().release();
  nb::list written;
  for (const auto& [parameter, tensor] : tensors_) {
    if (usage.parameters[parameter].written) written.append(tensor);
  }
  if (!written.empty()) increment_version(written);
}

void Binder::add_numbered(nb::handle value) {
  arguments.add_to_key(kNumbered);
  arguments.add_to_key(nb::cast<std::int64_t>(kernel_.attr("_number_constant")(value)));
}

nb::object Binder::bind_constant(nb::handle value) {
  PyObject* object = value.ptr();
  const auto add = [&](KeyTag tag, std::int64_t word) {
    arguments.add_to_key(tag);
    arguments.add_to_key(word);
  };
  std::int64_t integer = 0;
  if (PyBool_Check(object)) {
    add(kBool, object == Py_True);
  } else if (PyLong_CheckExact(object) && nb::try_cast(value, integer)) {
    add(kInteger, integer);
  } else if (PyFloat_CheckExact(object)) {
    add(kFloat, std::bit_cast<std::int64_t>(PyFloat_AsDouble(object)));
  } else {
    add_numbered(value);
  }
  return describe_ ? description("ConstantArgument", value) : nb::object();
}

nb::object Binder::bind_number(nb::handle value, const Rule& rule) {
  PyObject* object = value.ptr();
  DType dtype = rule.integer_dtype;
  std::uint64_t bits = 0;
  if (PyBool_Check(object)) {
    dtype = DType::bool_;
    bits = object == Py_True;
  } else if (PyFloat_Check(object)) {
    dtype = DType::float32;
    bits = std::bit_cast<std::uint32_t>(static_cast<float>(PyFloat_AsDouble(object)));
  } else {
    int overflow = 0;
    const std::int64_t integer = PyLong_AsLongLongAndOverflow(object, &overflow);
    const bool narrow = dtype == DType::int32;
    if (overflow != 0 || (narrow && !std::in_range<std::int32_t>(integer))) {
      throw Error(ErrorKind::argument_overflow,
                  overflow != 0 ? "the integer does not fit 64 bits"
                                : format("{} does not fit int32; annotate the parameter with "
                                         "ct.ScalarInt64",
                                         integer));
    }
    bits = narrow ? static_cast<std::uint32_t>(integer) : static_cast<std::uint64_t>(integer);
  }
  arguments.add_scalar(dtype, bits);
  return describe_ ? description("ScalarArgument", dtype) : nb::object();
}

nb::object Binder::bind_items(nb::handle tuple, const Rule& rule, int depth) {
  if (depth == kMaxNesting) refuse(format("it is nested more than {} deep", kMaxNesting));
  const std::size_t count = Py_SIZE(tuple.ptr());
  if (rule.has_items && !rule.repeats && count != rule.items.size()) {
    refuse(format("it is annotated as a tuple of {} items, but has {}", rule.items.size(), count));
  }
  arguments.add_to_key(kTuple);
  arguments.add_to_key(static_cast<std::int64_t>(count));
  nb::object items = describe_ ? nb::list() : nb::object();
  for (std::size_t i = 0; i < count; ++i) {
    const Rule& item_rule = rule.has_items ? rule.items[rule.repeats ? 0 : i] : rule;
    try {
      const nb::object item = bind(PyTuple_GetItem(tuple.ptr(), i), item_rule, depth + 1);
      if (describe_) items.attr("append")(item);
    } catch (...) {
      rethrow_about(format("item {}: ", i));
    }
  }
  return describe_ ? nb::tuple(items) : items;
}

nb::object Binder::bind_list(nb::handle list, const runtime::ArrayOptions& options) {
  // Another thread may change the list while the kernel runs without the GIL.
  const nb::handle items = kept_.emplace_back(nb::tuple(list));
  std::pmr::vector<ArrayView> views(arguments.arena());
  views.reserve(nb::len(items));
  for (const nb::handle item : items) {
    const std::optional<ArrayView> view = read_array(item);
    if (!view) {
      refuse(format("a list can hold only arrays, but item {} is {}; pass a tuple", views.size(),
                    class_of(item)));
    }
    views.push_back(*view);
  }
  const runtime::ArraySignature element = arguments.add_list(views, options);
  return describe_ ? description("ListArgument", describe(element, options)) : nb::object();
}

void Binder::name_pe_of(const comm::Team& team) {
  const comm::Pe pe{team.world, team.pe};
  if (of_teams_.world != nullptr && of_teams_ != pe) {
    throw Error(ErrorKind::argument_value, "the teams of a launch must be of one world and one PE");
  }
  of_teams_ = pe;
}

nb::object Binder::bind_team(nb::handle value) {
  const auto& team =
      nb::cast<const comm::Team&>(kept_.emplace_back(value.attr("_as_kernel_team")()));
  name_pe_of(team);
  arguments.add_team(team);
  return describe_ ? description("TeamArgument", team.size) : nb::object();
}

nb::object Binder::bind_other(nb::handle value, const Rule& rule, int depth) {
  if (nb::hasattr(value.type(), "__dataclass_fields__")) {
    const nb::handle fields = kept_.emplace_back(interop("fields_of")(value));
    add_numbered(value.type());
    const nb::object items = bind_items(fields, rule, depth);
    return describe_ ? description("DataclassArgument", value.type(), items) : items;
  }
  if (nb::hasattr(value.type(), "_as_kernel_team")) return bind_team(value);
  if (value.is_none() && !rule.constant && comm::current_pe().world != nullptr) {
    refuse("it is None; a PE outside a team must not launch the team's kernels");
  }
  if (!rule.constant) return bind_number(interop("as_number")(value), rule);
  interop("check_constant")(value);
  return bind_constant(value);
}

}  // namespace tilewire::python
