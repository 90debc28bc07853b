
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "gil.h"
#include "runtime/worlds.h"

namespace nb = nanobind;
using namespace nb::literals;

void bind_nvshmem(nb::module_& module) {
  using namespace tilewire;
  using comm::NvshmemWorld;
  using python::kBlocks;

  nb::class_<NvshmemWorld>(module, "NvshmemWorld")
      .def_prop_ro("n_pes", [](const NvshmemWorld& world) { return world.n_pes(); })
      .def_prop_ro("gpu", [](const NvshmemWorld& world) { return world.device(world.my_pe()).gpu; })
      .def_static("members_of", &NvshmemWorld::members_of, "team"_a)
      .def(
          "team_flags",
          [](NvshmemWorld& world, int team) {
            return reinterpret_cast<std::uintptr_t>(world.team_flags(team));
          },
          "team"_a, kBlocks);
  module.def(
      "nvshmem_world",
      []() -> std::optional<NvshmemWorld*> {
        NvshmemWorld* world = runtime::nvshmem_world(std::nullopt);
        return world != nullptr ? std::optional(world) : std::nullopt;
      },
      nb::rv_policy::reference, kBlocks);
  module.def("leave_nvshmem_world", &runtime::leave_nvshmem_world, "ends_nvshmem"_a, kBlocks);
}
