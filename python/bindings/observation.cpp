#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "cpu/monitors/traffic.h"
#include "runtime/cpu_world.h"
#include "runtime/timeline.h"

namespace nb = nanobind;
using namespace nb::literals;

// The timeline, the count of traffic, and what the environment asks of the checker.
namespace tilewire::python {
namespace {

/// The sources as tuples, the spans as rows of 64-bit integers, and how many did not fit.
nb::tuple stop_timeline() {
  trace::Recorder::Contents contents;
  {
    const nb::gil_scoped_release released;
    contents = runtime::Timeline::stop();
  }
  constexpr std::array kActivities{"compute", "put", "get", "signal", "wait"};
  nb::list sources;
  for (const trace::Source& source : contents.sources) {
    sources.append(nb::make_tuple(kActivities.at(static_cast<int>(source.activity)), source.kernel,
                                  source.operation, source.array, source.how,
                                  nb::bytes(source.file.data(), source.file.size()), source.line));
  }
  const nb::bytes spans(contents.spans.data(), contents.spans.size() * sizeof(trace::Span));
  return nb::make_tuple(sources, spans, contents.dropped);
}

}  // namespace
}  // namespace tilewire::python

void bind_observation(nb::module_& module) {
  using namespace tilewire;

  module.def("start_timeline", &runtime::Timeline::start);
  module.def("stop_timeline", &python::stop_timeline,
             nb::sig("def stop_timeline() -> tuple[list[typing.Any], bytes, int]"));
  module.def("debug_options_requested", [] {
    const cpu::DebugOptions& debug = runtime::debug_options_requested();
    return std::pair(debug.check, debug.seed);
  });

  nb::class_<cpu::Traffic>(module, "Traffic")
      .def("__init__",
           [](cpu::Traffic* self, std::size_t n_pes) {
             const std::vector<std::int64_t> zeros(n_pes);
             new (self) cpu::Traffic{zeros, zeros, zeros};
           })
      .def_ro("sent", &cpu::Traffic::sent)
      .def_ro("fetched", &cpu::Traffic::fetched)
      .def_ro("signalled", &cpu::Traffic::signalled);
  module.def(
      "count_traffic",
      [](comm::World& world, int pe, std::shared_ptr<cpu::Traffic> traffic) {
        dynamic_cast<runtime::CpuWorld&>(world).state().traffic.at(pe) = std::move(traffic);
      },
      "world"_a, "pe"_a, "traffic"_a.none());
}
