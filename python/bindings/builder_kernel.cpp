#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "ir/ir.h"
#include "ir/text.h"

namespace nb = nanobind;
using namespace nb::literals;
using tilewire::ir::Alias;
using tilewire::ir::Hints;
using tilewire::ir::Kernel;

void bind_builder_kernel(nb::module_& module) {
  nb::class_<Hints>(module, "Hints")
      .def(nb::init<int, int, int, int, bool, bool>(), nb::kw_only(), "num_ctas"_a = 0,
           "occupancy"_a = 0, "num_worker_warps"_a = 0, "opt_level"_a = 3, "cooperative"_a = false,
           "maps_in_shared"_a = false);

  nb::class_<Alias>(module, "Alias")
      .def(nb::init<int, bool>(), "group"_a, "identical"_a = false)
      .def_ro("group", &Alias::group)
      .def_ro("identical", &Alias::identical)
      .def(
          "__eq__", [](const Alias& self, const Alias& other) { return self == other; },
          nb::is_operator(), nb::sig("def __eq__(self, other: object, /) -> bool"));

  nb::class_<Kernel>(module, "Kernel")
      .def_ro("name", &Kernel::name)
      .def("with_aliasing", &tilewire::ir::with_aliasing)
      .def("__str__", [](const Kernel& kernel) { return to_text(kernel); });
}
