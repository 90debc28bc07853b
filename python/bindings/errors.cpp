#include "errors.h"

#include <string_view>

#include "signals.h"

namespace nb = nanobind;

namespace tilewire::python {
namespace {

nb::object errors_module() { return nb::module_::import_("tilewire._errors"); }

/// Messages quote paths and compiler logs, which need not be valid UTF-8.
nb::object to_str(std::string_view text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

const char* class_name(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::syntax: return "TileSyntaxError";
    case ErrorKind::type: return "TileTypeError";
    case ErrorKind::value: return "TileValueError";
    case ErrorKind::unsupported: return "TileUnsupportedFeatureError";
    case ErrorKind::internal: return "TileInternalError";
    case ErrorKind::compiler_failed: return "TileCompilerExecutionError";
    case ErrorKind::compiler_timeout: return "TileCompilerTimeoutError";
    case ErrorKind::argument_type: return "TypeError";
    case ErrorKind::argument_value: return "ValueError";
    case ErrorKind::argument_overflow: return "OverflowError";
    case ErrorKind::out_of_memory: return "MemoryError";
    case ErrorKind::runtime: return "RuntimeError";
    case ErrorKind::comm: return "CommError";
    case ErrorKind::comm_timeout: return "CommTimeoutError";
    case ErrorKind::peer_failed: return "PeerFailedError";
    case ErrorKind::deadlock: return "DeadlockError";
    case ErrorKind::race: return "RaceError";
    case ErrorKind::unreachable: return "UnreachableError";
  }
  return "TileInternalError";
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object exception = to_python(error);
    PyErr_SetObject(exception.type().ptr(), exception.ptr());
  } catch (const Interrupt& interrupt) {
    PyErr_SetObject(interrupt.raised.type().ptr(), interrupt.raised.value().ptr());
  }
}

}  // namespace

nb::object to_python(const Location& location) {
  if (!location) return nb::none();
  return errors_module().attr("Location")(to_str(location->file), to_str(location->function),
                                          location->line, location->column, location->last_line,
                                          location->end_column, to_python(location->caller));
}

nb::object to_python(const Error& error) {
  return errors_module().attr("make_error")(class_name(error.kind()), to_str(error.what()),
                                            to_python(error.location()));
}

}  // namespace tilewire::python

void bind_errors(nb::module_& /*module*/) {
  nb::register_exception_translator(tilewire::python::translate);
}
