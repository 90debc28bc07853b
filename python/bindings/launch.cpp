#include "runtime/launch.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <nanobind/typing.h>

#include "dispatch.h"
#include "driver/gpu.h"
#include "driver/search.h"
#include "errors.h"
#include "ir/text.h"
#include "runtime/aliasing.h"
#include "runtime/assembler.h"
#include "signals.h"
#include "support/format.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace tilewire::python {
namespace {

using runtime::Place;
using runtime::Variant;

ir::Grid read_grid(nb::handle given) {
  if (!PyTuple_Check(given.ptr())) {
    throw Error(ErrorKind::argument_type,
                format("The grid must be a tuple of integers, not {}", class_of(given)));
  }
  const Py_ssize_t rank = Py_SIZE(given.ptr());
  if (rank > 3) {
    throw Error(ErrorKind::argument_value, format("A grid has at most 3 axes, not {}", rank));
  }
  ir::Grid grid{1, 1, 1};
  for (Py_ssize_t axis = 0; axis < rank; ++axis) {
    const nb::handle item = PyTuple_GetItem(given.ptr(), axis);
    if (!PyIndex_Check(item.ptr())) {
      throw Error(ErrorKind::argument_type,
                  format("Axis {} of the grid must be an integer, not {}", axis, class_of(item)));
    }
    const Py_ssize_t extent = PyNumber_AsSsize_t(item.ptr(), nullptr);  // saturates
    if (extent == -1 && PyErr_Occurred()) nb::raise_python_error();
    grid[axis] = runtime::grid_extent(static_cast<int>(axis), extent);
  }
  return grid;
}

driver::Stream read_stream(nb::handle stream) {
  static const nb::handle torch_attribute = PyUnicode_InternFromString("cuda_stream");
  nb::object handle = nb::borrow(stream);
  if (!PyLong_Check(stream.ptr())) handle = nb::getattr(stream, torch_attribute, nb::none());
  if (!PyLong_Check(handle.ptr()) || PyBool_Check(handle.ptr())) {
    handle = interop("stream_handle")(stream);
  }
  const auto address = static_cast<std::uintptr_t>(PyLong_AsUnsignedLongLong(handle.ptr()));
  if (PyErr_Occurred()) nb::raise_python_error();
  return reinterpret_cast<driver::Stream>(address);
}

/// Lets Ctrl-C through while the GIL is released. A PE on a thread of its own hears of it as the
/// failure of its world.
void poll_for_interrupt() {
  if (const comm::Pe pe = comm::current_pe(); pe.world) pe.world->throw_if_failed(pe.index);
  check_signals();
}

void launch(nb::handle stream, nb::handle grid_tuple, nb::handle kernel, nb::handle values,
            bool programmatic_dependent_launch) {
  const ir::Grid grid = read_grid(grid_tuple);
  Dispatch dispatch(kernel, values);
  Binder& binder = dispatch.binder();

  runtime::LaunchOptions options{.programmatic_dependent_launch = programmatic_dependent_launch};
  std::optional<Device> device = binder.arguments.device();
  const bool on_gpu = device ? device->is_gpu() : !stream.is_none();
  if (on_gpu) options.stream = read_stream(stream);
  if (!device) device = on_gpu ? Device{driver::current_gpu()} : Device{};
  const Variant& variant = dispatch.variant_on(*device);
  const Place& place = dispatch.place();
  if (!on_gpu) options.poll = place.pe.world ? check_signals : poll_for_interrupt;
  binder.note_writes(variant.usage);

  // On a GPU too: a full queue blocks the launch, and other PEs need the GIL to unblock it.
  const nb::gil_scoped_release released;
  runtime::launch(variant, place, binder.arguments, grid, options);
}

std::int64_t prepare(nb::handle kernel, nb::handle values, std::optional<int> gpu,
                     const comm::Team* team) {
  Dispatch dispatch(kernel, values);
  if (team != nullptr) dispatch.binder().name_pe_of(*team);
  const Variant& variant =
      dispatch.variant_on(dispatch.binder().arguments.device().value_or(Device{gpu.value_or(-1)}));
  const nb::gil_scoped_release released;
  return runtime::prepare(variant, dispatch.place());
}

nb::any describe(nb::handle kernel, nb::handle values) {
  const nb::object held = dispatcher_of(kernel);
  const Binder binder(kernel, nb::inst_ptr<Dispatcher>(held)->signature, values, true);
  return nb::borrow<nb::any>(binder.descriptions);
}

ir::Aliasing find_aliasing(nb::handle kernel, nb::handle values, const ir::Kernel& code) {
  const nb::object held = dispatcher_of(kernel);
  Binder binder(kernel, nb::inst_ptr<Dispatcher>(held)->signature, values, false);
  return runtime::AliasFinder(code)(binder.arguments);
}

std::optional<cuda::Target> narrow_target(nb::handle kernel, nb::handle values,
                                          const ir::Kernel& code, const cuda::Target& target) {
  const nb::object held = dispatcher_of(kernel);
  Binder binder(kernel, nb::inst_ptr<Dispatcher>(held)->signature, values, false);
  return runtime::NetworkUse(code).narrow(target, binder.arguments);
}

std::shared_ptr<Variant> compile(const ir::Kernel& kernel, std::optional<cuda::Target> target,
                                 std::optional<double> timeout_seconds) {
  runtime::Settings settings = runtime::Settings::from_environment();
  if (timeout_seconds) settings.timeout_seconds = timeout_seconds;
  const nb::gil_scoped_release released;
  return std::make_shared<Variant>(ir::clone(kernel), target, settings, poll_for_interrupt);
}

nb::typed<nb::dict, nb::str, nb::any> report(const Variant& variant) {
  const cuda::Program& program = *variant.gpu_program;
  nb::list remarks;
  for (const cuda::Remark& remark : program.remarks) {
    remarks.append(nb::make_tuple(to_python(remark.location), remark.text));
  }
  nb::dict fields;
  fields["ir"] = ir::to_text(variant.kernel);
  fields["lowered_ir"] = program.lowered_ir;
  fields["source"] = program.source;
  fields["ptx"] = program.binary.ptx;
  fields["cubin"] = nb::bytes(program.binary.cubin.data(), program.binary.cubin.size());
  fields["log"] = program.binary.log;
  fields["entry"] = program.entry;
  fields["threads"] = program.threads;
  fields["registers"] = program.registers;
  fields["spilled_bytes"] = program.spilled_bytes;
  fields["shared_bytes"] = program.shared_bytes;
  fields["remarks"] = remarks;
  return fields;
}

constexpr const char* kLaunchDoc = R"(Runs a kernel once for each block of `grid`.

The arrays choose the back end. With CUDA arrays the kernel is put on `stream`: a torch, CuPy or
Numba stream, or a raw handle. With host arrays it runs on the CPU, `stream` is ignored, and the
call returns when it is done. With no arrays, a `stream` of None chooses the CPU.)";

}  // namespace
}  // namespace tilewire::python

void bind_launch(nb::module_& module) {
  using namespace tilewire;
  using namespace tilewire::python;

  nb::class_<cuda::Target>(module, "Target")
      .def(
          "__init__",
          [](cuda::Target* self, const std::string& arch, int n_pes, bool system_scope,
             bool multicast) {
            new (self) cuda::Target(cuda::Target::named(arch));
            self->n_pes = n_pes;
            self->system_scope = system_scope;
            self->multicast = multicast;
          },
          "arch"_a, "n_pes"_a = 0, "system_scope"_a = false, "multicast"_a = false)
      .def_ro("sm", &cuda::Target::sm)
      .def_ro("n_pes", &cuda::Target::n_pes)
      .def_prop_ro("spans_network", &cuda::Target::spans_network);
  nb::class_<Variant>(module, "Variant").def("report", &report);
  nb::class_<Dispatcher>(module, "Dispatcher")
      .def("__init__", [](Dispatcher* self, std::string function, std::vector<std::string> names,
                          const std::vector<nb::object>& rules) {
        Signature signature{std::move(function), std::move(names)};
        for (const nb::handle rule : rules) signature.rules.emplace_back(rule);
        new (self) Dispatcher{std::move(signature)};
      });

  module.def("launch", &python::launch, nb::arg().none(), nb::arg().none(), nb::arg().none(),
             nb::arg().none(), nb::kw_only(), "programmatic_dependent_launch"_a = false,
             nb::sig("def launch(stream: object, grid: tuple[int, ...], kernel: object, "
                     "kernel_args: tuple[object, ...], /, *, "
                     "programmatic_dependent_launch: bool = False) -> None"),
             kLaunchDoc);
  module.def("prepare", &python::prepare, "kernel"_a.none(), "args"_a.none(), "gpu"_a.none(),
             "team"_a.none() = nb::none());
  module.def("describe", &python::describe, "kernel"_a.none(), "args"_a.none(),
             nb::sig("def describe(kernel: object, args: object) -> tuple[typing.Any, ...]"));
  module.def("find_aliasing", &python::find_aliasing, "kernel"_a, "args"_a, "code"_a,
             "How a launch with `args` would find them to overlap, if `code` is the kernel's IR.");
  module.def("narrow_target", &python::narrow_target, "kernel"_a, "args"_a, "code"_a, "target"_a,
             "`target`, without its network unless a launch with `args` would need that.");
  module.def("compile", &python::compile, "kernel"_a, "target"_a.none(),
             "timeout_seconds"_a.none());
  module.def("set_package_folders", &driver::set_package_folders);
  module.def("wait_for_abandoned_compiles", &runtime::wait_for_abandoned_compiles);
}
