#pragma once

#include <nanobind/nanobind.h>

#include "tilewire/error.h"

namespace tilewire::python {

/// The name of its type, for a message.
inline std::string class_of(nanobind::handle value) {
  return nanobind::str(value.type().attr("__name__")).c_str();
}

/// The `tilewire._errors.Location` of a source span, or None.
nanobind::object to_python(const Location& location);

/// The exception that Python raises for `error`.
nanobind::object to_python(const Error& error);

}  // namespace tilewire::python
