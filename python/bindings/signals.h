#pragma once

#include <nanobind/nanobind.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace tilewire::python {

/// Runs Python's signal handlers, and throws what they raise. They run only on the main thread, so
/// on any other this does not even take the GIL.
inline void check_signals() {
  if (syscall(SYS_gettid) != getpid()) return;
  const nanobind::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) nanobind::raise_python_error();
}

}  // namespace tilewire::python
