#include "tilewire/dtype.h"

#include <nanobind/nanobind.h>

namespace nb = nanobind;
using tilewire::DType;

void bind_dtype(nb::module_& module) {
  nb::enum_<DType> type(module, "DType", "The type of a tile's or an array's elements.");
  for (int i = 0; i < tilewire::kDTypeCount; ++i) {
    // The names are string literals, so they end in a null.
    type.value(name(static_cast<DType>(i)).data(), static_cast<DType>(i));
  }
  const auto text = [](DType dtype) { return name(dtype).data(); };
  type.def_prop_ro("bitwidth", &tilewire::bit_width, "The bits of one element.")
      .def("__str__", text)
      .def("__repr__", text)
      .def(
          "__call__",
          [](DType /*dtype*/, const nb::args& /*value*/) {
            PyErr_SetString(PyExc_RuntimeError, "A dtype can only be called inside a kernel");
            throw nb::python_error();
          },
          nb::sig("def __call__(self, value: object = 0, /) -> typing.Any"));
}
