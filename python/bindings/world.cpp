#include "comm/world.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "comm/gpu_world.h"
#include "runtime/launch.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace tilewire::python {
namespace {

using comm::GpuWorld;
using comm::World;

/// `layout` gives the dtype, shape and strides. `values` is the address of packed host memory.
Array allocate(World& world, int pe, const std::string& call, Array layout, std::size_t bytes,
               bool zeroed, std::optional<std::uintptr_t> values) {
  layout.device = world.device(pe);
  layout.owner = world.allocate(pe, call, bytes, [&](std::byte* memory) {
    layout.data = memory;
    if (zeroed) world.zero(pe, memory, bytes);
    if (values) world.write(pe, layout.view(), reinterpret_cast<const std::byte*>(*values));
  });
  return layout;
}

/// The number of PEs in the calling thread's world, and whether they are on several GPUs.
std::pair<int, bool> current_world() {
  const World* world = comm::current_pe().world;
  const auto* on_gpus = dynamic_cast<const GpuWorld*>(world);
  return {world ? world->n_pes() : 0, on_gpus && on_gpus->spans_gpus()};
}

}  // namespace
}  // namespace tilewire::python

void bind_world(nb::module_& module) {
  using namespace tilewire;
  using namespace tilewire::python;
  constexpr nb::call_guard<nb::gil_scoped_release> kBlocks;

  nb::class_<World>(module, "World")
      .def_prop_ro("n_pes", &World::n_pes)
      .def_prop_ro("closed", &World::closed)
      .def_prop_ro("has_unreported_failure", &World::has_unreported_failure)
      .def_prop_ro("failed_pe",
                   [](const World& world) {
                     const auto failure = world.failure();
                     return failure ? std::optional(failure->pe) : std::nullopt;
                   })
      .def("gpu",
           [](const World& world, int pe) {
             const Device device = world.device(pe);
             return device.is_gpu() ? std::optional(device.gpu) : std::nullopt;
           })
      .def("stream",
           [](const World& world, int pe) {
             return reinterpret_cast<std::uintptr_t>(
                 dynamic_cast<const GpuWorld&>(world).stream(pe));
           })
      .def("allocate", &allocate, "pe"_a, "call"_a, "layout"_a, "bytes"_a, "zeroed"_a,
           "values"_a.none(), kBlocks)
      .def(
          "read",
          [](World& world, int pe, const Array& from, std::uintptr_t to) {
            world.read(pe, from.view(), reinterpret_cast<std::byte*>(to));
          },
          kBlocks)
      .def(
          "write",
          [](World& world, int pe, const Array& to, std::uintptr_t from) {
            world.write(pe, to.view(), reinterpret_cast<const std::byte*>(from));
          },
          kBlocks)
      .def(
          "fail",
          [](World& world, int pe, const std::string& message) {
            world.collect_kernel_failure();  // it came first, and may be the cause
            world.fail(pe, std::make_exception_ptr(Error(ErrorKind::comm, message)));
          },
          kBlocks)
      .def("barrier", &World::barrier, kBlocks)
      .def("synchronize", &World::synchronize, kBlocks)
      .def("enter", &World::enter, kBlocks)
      .def(
          "leave", [](World& world, int pe) { world.leave(pe); }, kBlocks)
      .def("raise_failure", [](World& world, int pe) { world.threads().throw_if_dead(pe); })
      .def("close", &World::close, kBlocks);

  module.def("make_world", &runtime::make_world, "on_gpu"_a, "n_pes"_a, "timeout_seconds"_a,
             kBlocks);
  module.def("current_world", &current_world);
  module.def("current_gpu", &driver::current_gpu);
  module.def("gpu_count", &driver::gpu_count);
  module.def("uses_system_driver", [] { return driver::cuda().is_system_driver; });
}
