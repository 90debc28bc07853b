#include "cuda/invocation.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "cuda/interface.h"
#include "support/format.h"

namespace tilewire::cuda {
namespace {

using ir::ArrayArgument;

constexpr std::size_t kMostParameterBytes = 32764;
constexpr unsigned kTallestLaunch = 65535;  // along y and z

/// The parameters' values, and the pointers to them that the driver takes.
class Parameters {
 public:
  Parameters() { pointers_.reserve(64); }

  std::byte* reserve(std::size_t bytes, std::size_t alignment = 8) {
    used_ = (used_ + alignment - 1) / alignment * alignment + bytes;
    if (used_ > kMostParameterBytes) {
      throw Error(
          ErrorKind::unsupported,
          format("a GPU kernel's arguments may take at most {} bytes", kMostParameterBytes));
    }
    return static_cast<std::byte*>(pointers_.emplace_back(&storage_.at(used_ - bytes)));
  }

  /// Little-endian, so a narrower parameter reads the low end.
  template <class T>
  T& add(const T& value) {
    return *new (reserve(sizeof(T), alignof(T))) T(value);
  }

  void add_symmetric(std::uint32_t* epoch, std::span<const std::int64_t> peer_offsets) {
    std::byte* place = reserve(sizeof(epoch) + peer_offsets.size_bytes());
    std::memcpy(place, static_cast<void*>(&epoch), sizeof(epoch));
    std::memcpy(place + sizeof(epoch), peer_offsets.data(), peer_offsets.size_bytes());
  }

  void** pointers() { return pointers_.data(); }

 private:
  alignas(device::TensorMap) std::array<std::byte, kMostParameterBytes> storage_;
  std::size_t used_ = 0;
  std::vector<void*> pointers_;
};

void add_list(Parameters& parameters, std::span<const ArrayArgument> list,
              const LaunchResources& resources) {
  std::vector<std::int64_t> words;
  for (const ArrayArgument& array : list) {
    words.push_back(reinterpret_cast<std::intptr_t>(array.data));
    words.insert(words.end(), array.shape.begin(), array.shape.end());
    words.insert(words.end(), array.strides.begin(), array.strides.end());
  }
  parameters.add(resources.upload(words));
  parameters.add(list.size());
}

TensorMapRequest request_for(const Interface::Map& map, const ArrayArgument& array,
                             int element_bytes, std::byte* nowhere) {
  constexpr std::size_t kNowhereBytes = 256;
  const bool empty = std::ranges::count(array.shape, 0) > 0;
  TensorMapRequest request{empty ? nowhere + (map.stores ? kNowhereBytes : 0) : array.data,
                           element_bytes, static_cast<int>(map.axes.size())};
  for (std::size_t i = 0; i < map.axes.size(); ++i) {
    const std::size_t axis = map.axes[i];
    request.extents.at(i) = empty ? 1 : array.shape[axis];
    request.box.at(i) = map.box[axis];
    if (i > 0) request.stride_bytes.at(i - 1) = empty ? 16 : array.strides[axis] * element_bytes;
  }
  request.swizzle_bytes = static_cast<int>(request.box[0]) * element_bytes;
  return request;
}

}  // namespace

std::size_t collective_scratch_bytes(int n_pes) {
  return device::kCollectiveSlots *
         (sizeof(device::SlotHeader) + sizeof(device::Inbox) * 2 * n_pes);
}

void invoke(const Program& program, std::span<const ir::Argument> arguments, const ir::Grid& grid,
            const LaunchResources& resources, const Submit& submit) {
  const Interface& interface = *program.interface;
  Parameters parameters;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const ir::Argument& argument = arguments[i];
    if (interface.parameters[i].is_tile()) {
      parameters.add(argument.scalar);
    } else if (interface.parameters[i].is_array()) {
      parameters.add(argument.array.data);
      for (const std::int64_t extent : argument.array.shape) parameters.add(extent);
      for (const std::int64_t stride : argument.array.strides) parameters.add(stride);
    } else {
      add_list(parameters, argument.list, resources);
    }
  }
  device::Grid& place =
      parameters.add(device::Grid{{grid[0], grid[1], grid[2]}, {}, resources.counter});
  if (interface.n_pes > 0) parameters.add(resources.world);
  for (const std::size_t i : interface.symmetric) {
    parameters.add_symmetric(arguments[i].array.symmetric->epoch,
                             arguments[i].array.symmetric->peer_offsets);
  }
  if (interface.collectives) {
    parameters.add(resources.collective_scratch);
    parameters.add_symmetric(nullptr, resources.collective_peer_offsets);
  }
  for (const Interface::Map& map : interface.maps) {
    const int element_bytes = byte_width(interface.parameters[map.parameter].dtype);
    resources.encode_map(
        request_for(map, arguments[map.parameter].array, element_bytes, resources.nowhere),
        parameters.add(device::TensorMap{}));
  }

  const double blocks = static_cast<double>(grid[0]) * grid[1] * grid[2];
  if (program.schedule != ir::Schedule::direct) {
    if (blocks > INT32_MAX) {
      throw Error(ErrorKind::argument_value,
                  format("the grid has {:.0f} blocks, and this kernel can run at most {}", blocks,
                         INT32_MAX));
    }
    // Even an empty launch counts its epochs.
    const double fewest = program.schedule == ir::Schedule::counted ? 1 : 0;
    const auto workers =
        static_cast<unsigned>(std::max(fewest, std::min<double>(blocks, resources.workers)));
    if (workers > 0) submit({workers, 1, 1}, parameters.pointers());
    return;
  }
  const auto piece = [&](int axis) {
    return std::min<unsigned>(grid.at(axis) - place.first[axis], kTallestLaunch);
  };
  for (place.first[2] = 0; blocks > 0 && place.first[2] < grid[2];
       place.first[2] += kTallestLaunch) {
    for (place.first[1] = 0; place.first[1] < grid[1]; place.first[1] += kTallestLaunch) {
      submit({static_cast<unsigned>(grid[0]), piece(1), piece(2)}, parameters.pointers());
    }
  }
}

}  // namespace tilewire::cuda
