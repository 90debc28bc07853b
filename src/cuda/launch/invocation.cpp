#include "cuda/launch/invocation.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <iterator>
#include <vector>

#include "cuda/launch/parameters.h"
#include "support/format.h"

namespace tilewire::cuda {
namespace {

using ir::ArrayArgument;

constexpr unsigned kTallestLaunch = 65535;  // along y and z

/// The parameters' values, and the pointers to them that the driver takes.
class Parameters {
 public:
  Parameters() { pointers_.reserve(64); }

  std::byte* reserve(std::size_t bytes, std::size_t alignment = 8) {
    used_ = (used_ + alignment - 1) / alignment * alignment + bytes;
    if (used_ > kMostParameterBytes)
      throw Error(ErrorKind::internal, "a kernel's parameters take more room than was checked");
    return static_cast<std::byte*>(pointers_.emplace_back(&storage_.at(used_ - bytes)));
  }

  /// The low end of `bits`. The next parameter overwrites the rest.
  void add_scalar(std::uint64_t bits, DType dtype) {
    std::memcpy(reserve(byte_width(dtype), byte_width(dtype)), &bits, sizeof bits);
  }

  template <class T>
  T& add(const T& value) {
    return *new (reserve(sizeof(T), alignof(T))) T(value);
  }

  /// One parameter that is `head` followed by `words`.
  template <class T>
  void add(const T& head, std::span<const std::int64_t> words) {
    std::byte* place = reserve(sizeof(T) + words.size_bytes());
    std::memcpy(place, static_cast<const void*>(&head), sizeof(T));
    std::memcpy(place + sizeof(T), words.data(), words.size_bytes());
  }

  void** pointers() { return pointers_.data(); }

 private:
  alignas(device::TensorMap) std::array<std::byte, kMostParameterBytes + 8> storage_;
  std::size_t used_ = 0;
  std::vector<void*> pointers_;
};

static_assert(ir::kNoCopy == device::kAbsent);

/// The words of a `device::Copies` of every `stride`-th PE from `start` on.
std::vector<std::int64_t> copies_of(const ir::Symmetric& symmetric, int count, int start = 0,
                                    int stride = 1) {
  std::vector<std::int64_t> words(count + 1, symmetric.multicast_offset);
  for (int i = 0; i < count; ++i) words[i] = symmetric.peer_offsets[start + i * stride];
  return words;
}

void add_team(Parameters& parameters, const ir::Team& team, std::span<const ir::Argument> arguments,
              const LaunchResources& resources) {
  std::uint32_t number = 0;
  for (const ir::Argument& argument : arguments) {
    if (team.id == 0 || argument.team == nullptr) continue;
    ++number;
    if (argument.team->id == team.id) break;
  }
  parameters.add(
      device::Membership{
          .rank = team.size == 1 ? 0 : (resources.world.my_pe - team.start) / team.stride,
          .start = team.start,
          .stride = team.stride,
          .number = number,
          .slots = static_cast<std::uint32_t>(resources.collective_slots),
          .scratch = static_cast<char*>(team.scratch)},
      copies_of(*team.scratch_copies, team.size, team.start, team.stride));
}

/// `n_pes` is zero unless the arrays are used as symmetric ones.
void add_list(Parameters& parameters, std::span<const ArrayArgument> list, int n_pes,
              const LaunchResources& resources) {
  std::vector<std::int64_t> words;
  for (const ArrayArgument& array : list) {
    words.push_back(reinterpret_cast<std::intptr_t>(array.data));
    words.insert(words.end(), array.shape.begin(), array.shape.end());
    words.insert(words.end(), array.strides.begin(), array.strides.end());
    if (n_pes > 0) std::ranges::copy(copies_of(*array.symmetric, n_pes), std::back_inserter(words));
  }
  parameters.add(resources.upload(words));
  parameters.add_scalar(list.size(), DType::int32);
}

DType map_dtype(const Interface::Map& map, DType dtype) {
  using enum DType;
  if (map.elements == Interface::Map::Elements::floats) return dtype;
  if (map.elements == Interface::Map::Elements::rounded) return tfloat32;
  return std::array{uint8, uint16, uint32, uint64}.at(
      std::countr_zero<unsigned>(byte_width(dtype)));
}

TensorMapRequest request_for(const Interface::Map& map, const ArrayArgument& array, DType dtype,
                             std::byte* nowhere) {
  const int element_bytes = byte_width(dtype);
  constexpr std::size_t kNowhereBytes = 256;
  const bool empty = map.is_seed || std::ranges::count(array.shape, 0) > 0;
  TensorMapRequest request{empty ? nowhere + (map.stores ? kNowhereBytes : 0) : array.data,
                           map_dtype(map, dtype), static_cast<int>(map.axes.size())};
  for (std::size_t i = 0; i < map.axes.size(); ++i) {
    const std::size_t axis = map.axes[i];
    request.extents.at(i) = empty ? 1 : array.shape[axis];
    request.box.at(i) = map.box[axis];
    if (i > 0) request.stride_bytes.at(i - 1) = empty ? 16 : array.strides[axis] * element_bytes;
  }
  request.swizzle_bytes = static_cast<int>(request.box[0]) * element_bytes;
  return request;
}

void add_argument(Parameters& parameters, const Interface& interface,
                  std::span<const ir::Argument> arguments, std::size_t i,
                  const LaunchResources& resources) {
  const ir::Argument& argument = arguments[i];
  const ir::Type& type = interface.parameters[i];
  if (type.is_tile()) return parameters.add_scalar(argument.scalar, type.dtype);
  if (type.is_team()) return add_team(parameters, *argument.team, arguments, resources);
  if (!type.is_array()) {
    const bool symmetric = std::ranges::count(interface.symmetric, i) > 0;
    return add_list(parameters, argument.list, symmetric ? interface.n_pes : 0, resources);
  }
  parameters.add(argument.array.data);
  for (const auto numbers : {argument.array.shape, argument.array.strides}) {
    for (const std::int64_t number : numbers) parameters.add_scalar(number, type.index_dtype);
  }
}

/// Returns the grid among them, which changes between the pieces of a tall launch.
device::Grid& add_all(Parameters& parameters, const Interface& interface,
                      std::span<const ir::Argument> arguments, const ir::Grid& grid,
                      const LaunchResources& resources, int most_ctas) {
  device::Grid* place = nullptr;
  for_each_parameter(interface, [&](Parameter parameter, std::size_t i) {
    switch (parameter) {
      case Parameter::argument: add_argument(parameters, interface, arguments, i, resources); break;
      case Parameter::grid:
        place = &parameters.add(device::Grid{{grid[0], grid[1], grid[2]}, {}, resources.counter});
        break;
      case Parameter::world: parameters.add(resources.world); break;
      case Parameter::peers: {
        const ir::Symmetric& symmetric = *arguments[i].array.symmetric;
        parameters.add(symmetric.epoch, copies_of(symmetric, interface.n_pes));
        break;
      }
      case Parameter::everyone:
        add_team(parameters, *resources.everyone, arguments, resources);
        break;
      case Parameter::network: parameters.add(resources.network); break;
      case Parameter::emulated_link:
        parameters.add(resources.link, copies_of(*resources.link_clocks, interface.n_pes));
        break;
      case Parameter::observation: parameters.add(resources.observation); break;
      case Parameter::tensor_map: {
        const Interface::Map& map = interface.maps[i];
        const DType dtype = interface.parameters[map.parameter].dtype;
        resources.encode_map(
            request_for(map, arguments[map.parameter].array, dtype, resources.nowhere),
            parameters.add(device::TensorMap{}));
        break;
      }
      case Parameter::map_slots:
        parameters.add(resources.workspace(sizeof(device::TensorMap) * device::kMapSlots *
                                           interface.map_switches * most_ctas));
    }
  });
  return *place;
}

/// Rows that straddle cache lines cost L2 twice the requests, and sharing them gains a GEMM 15%.
/// With aligned rows it loses 1%.
bool loads_straddle_lines(const Interface& interface, std::span<const ir::Argument> arguments) {
  constexpr std::int64_t kLineBytes = 128;
  return std::ranges::any_of(interface.maps, [&](const Interface::Map& map) {
    const ArrayArgument& array = arguments[map.parameter].array;
    if (map.stores || map.axes.size() < 2 || array.strides.empty()) return false;
    const std::int64_t row_bytes =
        array.strides[map.axes[1]] * byte_width(interface.parameters[map.parameter].dtype);
    return (reinterpret_cast<std::intptr_t>(array.data) | row_bytes) % kLineBytes != 0;
  });
}

}  // namespace

int collective_slots(int sm_count) {
  constexpr int kFewest = 16;
  return std::max(kFewest, 2 * sm_count);
}

std::size_t collective_scratch_bytes(int members, int slots) {
  return slots * device::slot_bytes(members);
}

std::int64_t most_cooperative_blocks(const Program& program, std::int64_t resident, int slots) {
  return program.interface->needs_slot_each ? std::min<std::int64_t>(resident, slots) : resident;
}

void invoke(const Program& program, std::span<const ir::Argument> arguments, const ir::Grid& grid,
            const LaunchResources& resources, const Submit& submit) {
  const Interface& interface = *program.interface;
  const bool in_clusters =
      program.schedule == ir::Schedule::clustered &&
      (resources.insists_on_clusters || loads_straddle_lines(interface, arguments));
  const int cluster = in_clusters ? 2 : 1;
  const int most_ctas = std::max(resources.resident_ctas / cluster, 1) * cluster;
  Parameters parameters;
  device::Grid& place = add_all(parameters, interface, arguments, grid, resources, most_ctas);

  const double blocks = static_cast<double>(grid[0]) * grid[1] * grid[2];
  if (interface.needs_slot_each && blocks > resources.collective_slots) {
    throw Error(ErrorKind::argument_value,
                format("The grid has {:.0f} blocks, but a cooperative kernel that waits before or "
                       "between its collectives can have only {} here",
                       blocks, resources.collective_slots));
  }
  if (program.schedule != ir::Schedule::direct) {
    if (blocks > INT32_MAX) {
      throw Error(ErrorKind::argument_value,
                  format("the grid has {:.0f} blocks, and this kernel can run at most {}", blocks,
                         INT32_MAX));
    }
    // Even an empty launch counts its epochs.
    const double fewest = interface.fills_sms                                    ? most_ctas
                          : program.schedule == ir::Schedule::dynamic_persistent ? 1
                                                                                 : 0;
    const auto ctas = static_cast<unsigned>(
        std::clamp<double>(std::ceil(blocks / cluster) * cluster, fewest, most_ctas));
    if (ctas > 0) submit({ctas, 1, 1}, in_clusters, parameters.pointers());
    return;
  }
  const auto piece = [&](int axis) {
    return std::min<unsigned>(grid.at(axis) - place.first[axis], kTallestLaunch);
  };
  for (place.first[2] = 0; blocks > 0 && place.first[2] < grid[2];
       place.first[2] += kTallestLaunch) {
    for (place.first[1] = 0; place.first[1] < grid[1]; place.first[1] += kTallestLaunch) {
      submit({static_cast<unsigned>(grid[0]), piece(1), piece(2)}, false, parameters.pointers());
    }
  }
}

}  // namespace tilewire::cuda
