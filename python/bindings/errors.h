#pragma once

#include <nanobind/nanobind.h>

#include "tilewire/error.h"

namespace tilewire::python {

/// The `tilewire._errors.Location` of a source span, or None.
nanobind::object to_python(const Location& location);

/// The exception that Python raises for `error`.
nanobind::object to_python(const Error& error);

}  // namespace tilewire::python
