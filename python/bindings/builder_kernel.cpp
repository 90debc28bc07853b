#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "errors.h"
#include "ir/difference.h"
#include "ir/ir.h"
#include "ir/text.h"
#include "passes/usage.h"

namespace nb = nanobind;
using namespace nb::literals;
using tilewire::ir::Alias;
using tilewire::ir::Hints;
using tilewire::ir::Kernel;

namespace {

/// The teams through which a kernel communicates. Each is its place among the team parameters, or
/// nothing for the world.
std::set<std::optional<int>> joined_teams(const Kernel& kernel) {
  using namespace tilewire::ir;
  std::unordered_map<const Value*, std::optional<int>> places{{nullptr, std::nullopt}};
  int count = 0;
  for (const auto& parameter : kernel.body->arguments) {
    if (parameter->type.is_team()) places[parameter.get()] = count++;
  }
  std::set<std::optional<int>> teams;
  walk(*kernel.body, [&](const Op& op) {
    if (op.has(kCollective) || op.code == OpCode::peer || op.code == OpCode::multicast) {
      teams.insert(places.at(team_of(op)));
    }
  });
  // A wait does not say whose signal it is for.
  if (teams.empty() && tilewire::passes::analyse_usage(kernel).can_wait) teams.emplace();
  return teams;
}

nb::object locate_difference(const Kernel& a, const Kernel& b) {
  const tilewire::ir::Op* op = first_difference_beyond_shapes(a, b);
  return op == nullptr ? nb::none() : tilewire::python::to_python(op->location);
}

}  // namespace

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

  nb::class_<Kernel>(module, "Kernel", nb::dynamic_attr())
      .def_ro("name", &Kernel::name)
      .def("with_aliasing", &tilewire::ir::with_aliasing)
      .def("joined_teams", &joined_teams)
      .def("first_difference_beyond_shapes", &locate_difference,
           nb::sig("def first_difference_beyond_shapes(self, other: Kernel, /) -> "
                   "tilewire._errors.Location | None"))
      .def("__str__", [](const Kernel& kernel) { return to_text(kernel); });
}
