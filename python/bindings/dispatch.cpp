#include "dispatch.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "errors.h"
#include "runtime/worlds.h"
#include "support/format.h"

namespace nb = nanobind;

namespace tilewire::python {

nb::object dispatcher_of(nb::handle kernel) {
  static const nb::handle attribute = PyUnicode_InternFromString("_dispatcher");
  nb::object dispatcher = nb::steal(PyObject_GetAttr(kernel.ptr(), attribute.ptr()));
  if (dispatcher.is_valid() && nb::isinstance<Dispatcher>(dispatcher)) return dispatcher;
  if (!dispatcher.is_valid() && !PyErr_ExceptionMatches(PyExc_AttributeError))
    nb::raise_python_error();
  PyErr_Clear();
  throw Error(ErrorKind::argument_type,
              format("Expected a function decorated with @ct.kernel, not {}", class_of(kernel)));
}

Dispatch::Dispatch(nb::handle kernel, nb::handle values)
    : kernel_(kernel),
      values_(values),
      held_(dispatcher_of(kernel)),
      dispatcher_(*nb::inst_ptr<Dispatcher>(held_)),
      binder_(kernel, dispatcher_.signature, values, false) {}

template <class... More>
nb::object Dispatch::ask_kernel(const char* method, std::string_view key,
                                const std::optional<cuda::Target>& target,
                                const More&... more) const {
  const auto compiling = runtime::note_compile();
  comm::World* named = place_.launcher.world;  // which need not be the thread's
  const auto compiling_there = named ? named->rendezvous().compiles().begin() : nullptr;
  const Binder described(kernel_, dispatcher_.signature, values_, true);
  return kernel_.attr(method)(nb::bytes(key.data(), key.size()), described.descriptions, target,
                              place_.pe.world_size(), more...);
}

const runtime::Variant& Dispatch::variant_on(Device device) {
  place_ = runtime::Place::on(device, binder_.pe());
  const bool may_join = place_.pe.world == nullptr && device.is_gpu();
  auto& [key, found] = may_join ? specialise_outside_world() : specialise();
  if (place_.pe.world != nullptr && !found.implicit_arguments.is_none()) {
    if (place_.launcher != comm::current_pe()) {
      throw Error(ErrorKind::comm, format("{}() uses NVSHMEM's team calls, so it can only run in "
                                          "the world of the thread that launches it",
                                          dispatcher_.signature.function));
    }
    binder_.bind_implicit(nb::cast<nb::tuple>(found.implicit_arguments(values_)));
  }
  const ir::Aliasing aliasing = found.find_aliasing(binder_.arguments);
  const bool is_unlinked = found.network && !found.network->is_needed(binder_.arguments);
  auto& variants = is_unlinked ? found.unlinked_variants : found.variants;
  if (const auto compiled = variants.find(aliasing); compiled != variants.end())
    return *compiled->second;
  const auto target =
      is_unlinked ? found.network->narrow(place_.target(), binder_.arguments) : place_.target();
  const auto variant = nb::cast<std::shared_ptr<const runtime::Variant>>(
      ask_kernel("_variant", key, target, aliasing));
  return *variants.emplace(aliasing, variant).first->second;
}

Dispatch::Entry& Dispatch::specialise() {
  const std::optional<cuda::Target> target = place_.target();
  binder_.arguments.add_setting_to_key(place_.pe.world_size(), target);
  const std::span words = binder_.arguments.key();
  const std::string_view key(reinterpret_cast<const char*>(words.data()), words.size_bytes());
  auto& known = dispatcher_.specialisations;
  if (const auto found = known.find(key); found != known.end()) return *found;
  const nb::object built = ask_kernel("_ir", key, target);
  const auto& code = nb::cast<const ir::Kernel&>(built);
  Specialisation added{runtime::AliasFinder(code),
                       passes::analyse_usage(code).needs_world != nullptr,
                       nb::getattr(built, "implicit_arguments", nb::none())};
  if (target && target->spans_network()) added.network.emplace(code);
  return *known.emplace(key, std::move(added)).first;
}

/// Only a kernel that communicates joins, so that the others compile and fail as in any process.
Dispatch::Entry& Dispatch::specialise_outside_world() {
  if (dispatcher_.counts_pes) {
    join_nvshmem();
    return specialise();
  }
  try {
    Entry& alone = specialise();
    if (!alone.second.needs_world || !join_nvshmem()) return alone;
  } catch (const nb::python_error& error) {
    const nb::object lacks_world = nb::module_::import_("tilewire._errors").attr("CommError");
    if (!error.matches(lacks_world) || !join_nvshmem()) throw;
    dispatcher_.counts_pes = true;
  }
  return specialise();
}

bool Dispatch::join_nvshmem() {
  const nb::gil_scoped_release released;
  comm::NvshmemWorld* world = runtime::nvshmem_world(place_.device.gpu);
  if (world == nullptr) return false;
  place_.pe = {world, world->my_pe()};
  return true;
}

}  // namespace tilewire::python
