#pragma once

#include <nanobind/nanobind.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace tilewire::python {

/// What a signal's handler has raised. A world throws its failure at every later call, and
/// nanobind's own exception aborts the process if it reaches Python twice.
struct Interrupt {
  nanobind::python_error raised;
};

/// Runs Python's signal handlers, and throws what they raise. They run only on the main thread, so
/// on any other this does not even take the GIL.
inline void check_signals() {
  if (syscall(SYS_gettid) != getpid()) return;
  const nanobind::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw Interrupt{};
}

}  // namespace tilewire::python
