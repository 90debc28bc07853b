#include "comm/world.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "comm/gpu/gpu_world.h"
#include "gil.h"
#include "runtime/launch.h"
#include "runtime/worlds.h"
#include "support/format.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace tilewire::python {
namespace {

using comm::GpuWorld;
using comm::Team;
using comm::World;

/// nanobind binds no constant classes, and Python is given only a team's constant members.
std::shared_ptr<Team> for_python(const std::shared_ptr<const Team>& team) {
  return std::const_pointer_cast<Team>(team);
}

/// `layout` gives the dtype, shape and strides. `values` is the address of packed host memory.
Array allocate(const Team& team, const std::string& call, Array layout, std::size_t bytes,
               bool zeroed, std::optional<std::uintptr_t> values) {
  World& world = *team.world;
  const auto lock = world.lock(team.pe);
  layout.device = world.device(team.pe);
  layout.owner = world.heap(team.pe).allocate(team, call, bytes, [&](std::byte* memory) {
    layout.data = memory;
    if (zeroed) world.zero(team.pe, memory, bytes);
    if (values) world.write(team.pe, layout.view(), reinterpret_cast<const std::byte*>(*values));
  });
  return layout;
}

Array adopt(const Team& team, const std::string& call, Array array, nb::object owner) {
  comm::Buffer buffer{extent_of(array.view())};
  buffer.owner = {owner.release().ptr(), [](PyObject* object) {
                    if (!nb::is_alive()) return;
                    const nb::gil_scoped_acquire gil;
                    Py_DECREF(object);
                  }};

  const nb::gil_scoped_release released;
  const auto lock = team.world->lock(team.pe);
  array.owner = team.world->heap(team.pe).register_buffer(team, call, [&] {
    const Device device = team.world->device(team.pe);
    const auto refuse = [](const std::string& reason) { throw Error(ErrorKind::comm, reason); };
    if (array.device != device) {
      refuse(
          format("the buffer is on {}, but the PE is on {}", array.device.name(), device.name()));
    }
    if (array.read_only) refuse("the buffer is read-only, and peers may write to it");
    if (buffer.extent.bytes == 0) refuse("the buffer is empty");
    return buffer;
  });
  return array;
}

/// The id of the symmetric allocation that holds `array`, and the array's offset there in bytes.
std::optional<std::pair<std::int64_t, std::int64_t>> locate(const Team& team, const Array& array) {
  const auto lock = team.world->lock(team.pe);
  const comm::Allocation* allocation = team.world->heap(team.pe).find(extent_of(array.view()));
  if (allocation == nullptr) return std::nullopt;
  return std::pair(allocation->id, array.data - allocation->data);
}

/// On the CPU a copy waits for no launch, and so need not wait for another thread's.
std::unique_lock<std::recursive_mutex> lock_for_copy(World& world, int pe) {
  return world.device(pe).is_gpu() ? world.lock(pe) : std::unique_lock<std::recursive_mutex>();
}

void bind_team(nb::module_& module) {
  const nb::class_<ir::Team> for_kernels(module, "KernelTeam");
  nb::class_<Team, ir::Team>(module, "Team")
      .def_prop_ro("pe", [](const Team& team) { return team.pe; })
      .def_prop_ro("members",
                   [](const Team& team) { return std::tuple(team.start, team.stride, team.size); })
      .def("allocate", &allocate, "call"_a, "layout"_a, "bytes"_a, "zeroed"_a, "values"_a.none(),
           kBlocks)
      .def("locate", &locate, "array"_a, kBlocks)
      .def("adopt", &adopt, "call"_a, "array"_a, "owner"_a)
      .def(
          "split",
          [](const Team& parent, const std::string& call, const std::string& colour) {
            const auto lock = parent.world->lock(parent.pe);
            const std::shared_ptr<Team> team =
                for_python(parent.world->teams(parent.pe).split(parent, call, colour));
            return team ? std::optional(team) : std::nullopt;
          },
          "call"_a, "colour"_a, kBlocks)
      .def(
          "barrier",
          [](const Team& team) {
            const auto lock = team.world->lock(team.pe);
            team.world->barrier(team);
          },
          kBlocks);
}

/// The line of the program that has called the package on this thread.
Location users_line() {
  const nb::gil_scoped_acquire gil;
  const auto [file, function, line] = nb::cast<std::tuple<nb::bytes, std::string, int>>(
      nb::module_::import_("tilewire._errors").attr("users_line")());
  return std::make_shared<Frame>(Frame{{file.c_str(), file.size()}, function, line, 0, line});
}

}  // namespace
}  // namespace tilewire::python

void bind_world(nb::module_& module) {
  using namespace tilewire;
  using namespace tilewire::python;

  bind_team(module);
  nb::class_<World>(module, "World", nb::is_weak_referenceable())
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
      .def("is_neighbour",
           [](const World& world, int pe) { return world.rendezvous().is_neighbour(pe); })
      .def("transport", &World::transport)
      .def("memory_domain", &World::memory_domain)
      .def("multicast_domain", &World::multicast_domain)
      .def(
          "emulate_link",
          [](World& world, int pe, const Array* clocks, std::uint32_t latency_ns,
             float ns_per_byte) {
            auto& on_gpus = dynamic_cast<GpuWorld&>(world);
            if (clocks == nullptr) return on_gpus.emulate_link(pe, std::nullopt);
            auto* address = reinterpret_cast<device::LinkClocks*>(clocks->view().data);
            on_gpus.emulate_link(pe, device::LinkModel{address, latency_ns, ns_per_byte});
          },
          "pe"_a, "clocks"_a.none(), "latency_ns"_a = 0, "ns_per_byte"_a = 0)
      .def("is_on_one_gpu",
           [](World& world, int pe) { return dynamic_cast<GpuWorld&>(world).is_on_one_gpu(pe); })
      .def_prop_ro_static("link_clock_bytes", [](nb::handle) { return sizeof(device::LinkClocks); })
      .def("smallest_sm_count",
           [](const World& world, int pe) {
             const auto* on_gpus = dynamic_cast<const GpuWorld*>(&world);
             return on_gpus != nullptr ? on_gpus->smallest_sm_count(pe) : 0;
           })
      .def(
          "read",
          [](World& world, int pe, const Array& from, std::uintptr_t to) {
            const auto lock = lock_for_copy(world, pe);
            world.read(pe, from.view(), reinterpret_cast<std::byte*>(to));
          },
          kBlocks)
      .def(
          "write",
          [](World& world, int pe, const Array& to, std::uintptr_t from) {
            const auto lock = lock_for_copy(world, pe);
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
      .def(
          "synchronize",
          [](World& world, int pe) {
            const auto lock = world.lock(pe);
            world.synchronize(pe);
          },
          kBlocks)
      .def(
          "enter", [](World& world, int pe) { return for_python(world.enter(pe)); }, kBlocks)
      .def(
          "enter_detached",
          [](World& world, int pe) { return for_python(world.enter_detached(pe)); }, kBlocks)
      .def(
          "leave",
          [](World& world, int pe) {
            const auto lock = world.lock(pe);
            world.leave(pe);
          },
          kBlocks)
      .def("raise_failure", [](World& world, int pe) { world.rendezvous().throw_if_dead(pe); })
      .def("close", &World::close, kBlocks);

  module.def(
      "make_world",
      [](bool on_gpu, int n_pes, double timeout_seconds, bool check,
         std::optional<std::uint64_t> seed) {
        return runtime::make_world(on_gpu, n_pes, timeout_seconds, {check, seed}, users_line);
      },
      "on_gpu"_a, "n_pes"_a, "timeout_seconds"_a, "check"_a = false, "seed"_a.none() = nb::none(),
      kBlocks);
  module.def(
      "world_size", [] { return comm::current_pe().world_size(); }, "Zero outside a world.");
  module.def("target_in_world", &runtime::target_in_world, "arch"_a);
  module.def("current_gpu", &driver::current_gpu);
  module.def("gpu_count", &driver::gpu_count);
  module.def("uses_system_driver", [] { return driver::cuda().is_system_driver; });
}
