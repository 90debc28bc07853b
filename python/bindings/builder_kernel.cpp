#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include "ir/ir.h"
#include "ir/text.h"

namespace nb = nanobind;
using namespace nb::literals;
using tilewire::ir::Hints;
using tilewire::ir::Kernel;

void bind_builder_kernel(nb::module_& module) {
  nb::class_<Hints>(module, "Hints")
      .def(nb::init<int, int, int, int, bool, bool>(), nb::kw_only(), "num_ctas"_a = 0,
           "occupancy"_a = 0, "num_worker_warps"_a = 0, "opt_level"_a = 3, "cooperative"_a = false,
           "maps_in_shared"_a = false);

  nb::class_<Kernel>(module, "Kernel")
      .def_ro("name", &Kernel::name)
      .def("__str__", [](const Kernel& kernel) { return to_text(kernel); });
}
