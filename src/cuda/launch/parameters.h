#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/launch/interface.h"

/// The table of a generated kernel's parameters, which the emitter declares and a launch fills.
namespace tilewire::cuda {

inline constexpr std::size_t kMostParameterBytes = 32764;

/// The types are those of include/tilewire/device/abi.h.
enum class Parameter : std::uint8_t {
  argument,  // the IR's: an array as its address, extents and strides, a list as its table and
             // length
  grid,
  world,
  peers,     // the `Symmetric` of an array argument
  everyone,  // the world as a `Team`
  network,
  emulated_link,
  observation,
  tensor_map,
  map_slots,  // the address of the tensor maps that the kernel writes
};

/// Calls `visit(parameter, index)` in order. The index is that of the argument or the tensor map.
template <class Visit>
void for_each_parameter(const Interface& interface, const Visit& visit) {
  for (std::size_t i = 0; i < interface.parameters.size(); ++i) visit(Parameter::argument, i);
  visit(Parameter::grid, 0);
  if (interface.n_pes > 0) visit(Parameter::world, 0);
  for (const std::size_t i : interface.symmetric) {
    if (interface.parameters[i].is_array()) visit(Parameter::peers, i);
  }
  if (interface.takes_everyone) visit(Parameter::everyone, 0);
  if (interface.calls_nvshmem) visit(Parameter::network, 0);
  if (interface.emulates_link) visit(Parameter::emulated_link, 0);
  if (!interface.marks.empty()) visit(Parameter::observation, 0);
  for (std::size_t i = 0; i < interface.maps.size(); ++i) visit(Parameter::tensor_map, i);
  if (interface.map_switches > 0) visit(Parameter::map_slots, 0);
}

/// Throws if the parameters are more than a GPU takes. NVRTC would need many seconds to say so.
void check_parameter_bytes(const Interface& interface, const Location& kernel);

}  // namespace tilewire::cuda
