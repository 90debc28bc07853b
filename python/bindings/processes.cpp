#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "comm/processes/launchers.h"
#include "comm/processes/mpi_library.h"
#include "comm/processes/mpi_network.h"
#include "comm/processes/process_rendezvous.h"
#include "comm/processes/relay.h"
#include "gil.h"
#include "runtime/worlds.h"
#include "signals.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace tilewire::python {
namespace {

using comm::Job;
using comm::Network;
using comm::ProcessRendezvous;
using comm::Relay;

ProcessRendezvous& processes_of(const comm::World& world) {
  return dynamic_cast<ProcessRendezvous&>(world.rendezvous());
}

std::shared_ptr<comm::World> join_world(const Job& job, std::shared_ptr<Network> network,
                                        bool on_gpu, std::optional<std::uint64_t> delay_seed) {
  auto rendezvous = ProcessRendezvous::join(job, std::move(network), check_signals);
  return runtime::make_process_world(std::move(rendezvous), on_gpu, delay_seed);
}

std::pair<std::string, std::string> name_and_path(const driver::Mpi& mpi) {
  return {mpi.name, mpi.path};
}

void bind_networks(nb::module_& module) {
  const nb::class_<Network> network(module, "Network");
  nb::class_<Relay, Network>(module, "Relay")
      .def(nb::init<std::string>(), "carrier"_a)
      .def_prop_ro("closed", &Relay::closed)
      .def("take_outgoing",
           [](Relay& relay) {
             std::vector<std::pair<int, nb::bytes>> packets;
             for (const auto& [pe, bytes] : relay.take_outgoing()) {
               packets.emplace_back(pe, nb::bytes(bytes.data(), bytes.size()));
             }
             return packets;
           })
      .def("deliver",
           [](Relay& relay, int from, const nb::bytes& bytes) {
             relay.deliver({from, std::string(bytes.c_str(), bytes.size())});
           })
      .def("break_down", &Relay::break_down);

  module.def("load_mpi",
             [](const std::string& path) { return name_and_path(driver::load_mpi(path)); });
  module.def(
      "find_mpi",
      [](const std::string& launcher, const std::string& prefix) {
        return name_and_path(comm::find_mpi(launcher, prefix));
      },
      "launcher"_a, "prefix"_a);
  module.def(
      "make_mpi_network",
      [](const Job& job, const std::string& path, std::optional<std::uintptr_t> communicator) {
        return comm::make_mpi_network(job, driver::load_mpi(path), communicator, check_signals);
      },
      "job"_a, "path"_a, "communicator"_a.none(), kBlocks);
  module.def("finalize_mpi", &comm::finalize_mpi, kBlocks);
}

}  // namespace
}  // namespace tilewire::python

void bind_processes(nb::module_& module) {
  using namespace tilewire;
  using namespace tilewire::python;

  nb::class_<Job>(module, "Job")
      .def(nb::init<>())
      .def_rw("pe", &Job::pe)
      .def_rw("n_pes", &Job::n_pes)
      .def_rw("name", &Job::name)
      .def_rw("signature", &Job::signature)
      .def_rw("timeout_seconds", &Job::timeout_seconds)
      .def_rw("lasts_until_exit", &Job::lasts_until_exit);
  bind_networks(module);

  module.def("find_launcher",
             []() -> std::optional<std::tuple<std::string, int, int, std::optional<std::string>>> {
               const std::optional<comm::Launched> place = comm::find_launcher();
               if (!place) return std::nullopt;
               return std::tuple(place->launcher, place->pe, place->n_pes, place->name);
             });
  module.def("occupy_launchers_place", &comm::occupy_launchers_place);
  module.def("name_next_world", &comm::name_next_world);
  module.def("join_world", &join_world, "job"_a, "network"_a.none(), "on_gpu"_a,
             "delay_seed"_a.none(), kBlocks);
  module.def(
      "abandon", [](const comm::World& world) { processes_of(world).abandon(); }, kBlocks);
  module.def("is_abandoned",
             [](const comm::World& world) { return processes_of(world).is_abandoned(); });
}
