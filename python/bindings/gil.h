#pragma once

#include <nanobind/nanobind.h>

namespace tilewire::python {

/// Marks a binding that may block, and so runs without the GIL.
inline constexpr nanobind::call_guard<nanobind::gil_scoped_release> kBlocks;

}  // namespace tilewire::python
