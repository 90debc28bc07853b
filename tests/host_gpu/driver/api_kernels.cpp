// libcuda's modules, launches and tensor maps.

#include <cstring>
#include <span>

#include "driver/api.h"
#include "driver/graph.h"
#include "driver/launch.h"

namespace tilewire::driver {

using host_gpu::Kernel;
using host_gpu::kInvalidValue;
using host_gpu::refuse;
using host_gpu::Scheduler;
using host_gpu::text;

namespace {

constexpr int kNotFound = 500;
constexpr int kCooperativeLaunchTooLarge = 720;
constexpr unsigned kMaxParameterBytes = 32764;

struct LoadedKernel : Kernel {
  using Kernel::Kernel;
  int device = host_gpu::current_device().ordinal;
};

LoadedKernel& kernel_of(void* handle) { return *static_cast<LoadedKernel*>(handle); }

bool has_attribute(const LaunchConfig& config, LaunchAttributeId id) {
  for (const LaunchAttribute& attribute : std::span(config.attributes, config.attribute_count)) {
    if (attribute.id == id && attribute.values[0] != 0) return true;
  }
  return false;
}

unsigned cluster_blocks(const LaunchConfig& config) {
  return has_attribute(config, LaunchAttributeId::cluster_size) ? 2 : 1;
}

/// Empty if the launch is one that a card would take.
std::string launch_error(const LaunchConfig& config, const Kernel& kernel) {
  const auto [x, y, z] = config.blocks;
  if (x == 0 || y == 0 || z == 0 || x >= 1U << 31 || y > 65535 || z > 65535) {
    return text("there is no grid of (%u, %u, %u) blocks", x, y, z);
  }
  if (x % cluster_blocks(config) != 0) return text("%u blocks are not whole clusters", x);
  if (config.threads[1] != 1 || config.threads[2] != 1) return "blocks must be one-dimensional";
  if (config.threads[0] == 0 || config.threads[0] > std::min(kernel.header.max_threads, 1024U)) {
    return text("%u threads break the launch bounds", config.threads[0]);
  }
  if (config.shared_bytes > kernel.max_shared_bytes) {
    return text("%u bytes of shared memory are more than the function's limit of %u",
                config.shared_bytes, kernel.max_shared_bytes);
  }
  return "";
}

/// Empty if the map is one that the driver's manual allows. `map.box` may have been cut short.
std::string map_error(const host_gpu::TiledMap& map, const std::uint32_t* box) {
  if (reinterpret_cast<std::uintptr_t>(map.address) % 16 != 0) return "the array is misaligned";
  for (int axis = 0; axis < map.rank; ++axis) {
    if (map.extents[axis] == 0 || map.extents[axis] > 1ULL << 32) {
      return text("axis %d has the extent %llu", axis, map.extents[axis]);
    }
    if (axis > 0 && (map.stride_bytes[axis] % 16 != 0 || map.stride_bytes[axis] >= 1ULL << 40)) {
      return text("axis %d has a stride of %llu bytes", axis, map.stride_bytes[axis]);
    }
    if (box[axis] == 0 || box[axis] > 256) return text("axis %d has a box of %u", axis, box[axis]);
  }
  const unsigned row_bytes = box[0] * map.stride_bytes[0];
  if (row_bytes % 16 != 0) return text("16 does not divide the box's rows of %u bytes", row_bytes);
  if (map.swizzle_bytes > 16 && row_bytes > map.swizzle_bytes) {
    return text("the box's rows of %u bytes are wider than the swizzle", row_bytes);
  }
  std::uint64_t box_bytes = row_bytes;
  for (int axis = 1; axis < map.rank; ++axis) box_bytes *= box[axis];
  return box_bytes > host_gpu::kMaxSharedBytes ? "the box is larger than shared memory" : "";
}

}  // namespace

int cuModuleLoadData(Module* module, const void* image) {
  HOST_GPU_NEEDS_CONTEXT();
  // As a card does, even for kernels of other partitions.
  Scheduler::instance().await_all(host_gpu::current_device());
  try {
    *module = reinterpret_cast<Module>(new LoadedKernel(image));
    return kSuccess;
  } catch (const host_gpu::Fault& fault) {
    return refuse(fault.result, fault.message);
  }
}

int cuModuleGetFunction(Function* function, Module module, const char* name) {
  if (std::strcmp(kernel_of(module).header.entry, name) != 0) {
    return refuse(kNotFound, text("the module has no function %s", name));
  }
  *function = reinterpret_cast<Function>(module);
  return kSuccess;
}

int cuFuncLoad(Function) { return kSuccess; }

int cuFuncGetAttribute(int* value, FunctionAttribute attribute, Function function) {
  switch (attribute) {
    case FunctionAttribute::local_bytes: *value = 0; return kSuccess;
    case FunctionAttribute::max_dynamic_shared_bytes:
      *value = static_cast<int>(kernel_of(function).max_shared_bytes);
      return kSuccess;
    default: return refuse(kInvalidValue, "the emulator does not know this attribute");
  }
}

int cuFuncSetAttribute(Function function, FunctionAttribute attribute, int value) {
  if (attribute != FunctionAttribute::max_dynamic_shared_bytes ||
      static_cast<unsigned>(value) > host_gpu::kMaxSharedBytes) {
    return refuse(kInvalidValue,
                  text("attribute %d cannot be %d", static_cast<int>(attribute), value));
  }
  kernel_of(function).max_shared_bytes = value;
  return kSuccess;
}

int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Function function, int threads,
                                                std::size_t shared_bytes) {
  if (threads <= 0) return refuse(kInvalidValue, "a block needs threads");
  const Kernel& kernel = kernel_of(function);
  const bool fits = shared_bytes <= kernel.max_shared_bytes;
  *blocks = fits ? static_cast<int>(host_gpu::blocks_per_sm(kernel, threads, shared_bytes)) : 0;
  return kSuccess;
}

int cuLaunchKernelEx(const LaunchConfig* config, Function function, void** parameters, void**) {
  HOST_GPU_NEEDS_CONTEXT();
  const Kernel& kernel = kernel_of(function);
  if (std::string error = launch_error(*config, kernel); !error.empty()) {
    return refuse(kInvalidValue, std::move(error));
  }
  host_gpu::Grid grid{.kernel = &kernel,
                      .size = std::to_array(config->blocks),
                      .threads = config->threads[0],
                      .shared_bytes = config->shared_bytes,
                      .cluster_blocks = cluster_blocks(*config)};
  std::vector<std::string> values;
  unsigned parameter_bytes = 0;
  for (const unsigned* size = kernel.entry->parameter_sizes; *size != 0; ++size) {
    values.emplace_back(static_cast<const char*>(*parameters++), *size);
    parameter_bytes += *size;
  }
  if (parameter_bytes > kMaxParameterBytes) return refuse(kInvalidValue, "too many parameters");

  host_gpu::Stream& stream = host_gpu::stream_of(config->stream);
  host_gpu::Partition* partition = stream.partition;
  if (partition->device != kernel_of(function).device) {
    return refuse(host_gpu::kInvalidHandle, "the function and the stream are of different devices");
  }
  const unsigned room =
      partition->sms * host_gpu::blocks_per_sm(kernel, grid.threads, grid.shared_bytes);
  if (has_attribute(*config, LaunchAttributeId::cooperative) &&
      std::uint64_t{grid.size[0]} * grid.size[1] * grid.size[2] > room) {
    return refuse(kCooperativeLaunchTooLarge, text("only %u blocks can be resident", room));
  }
  const bool early = has_attribute(*config, LaunchAttributeId::programmatic_serialization);
  enqueue(stream, [grid, values = std::move(values), partition, early]() mutable {
    grid.parameters.clear();
    for (std::string& value : values) grid.parameters.push_back(value.data());
    return std::make_unique<host_gpu::Launch>(grid, *partition, early);
  });
  return kSuccess;
}

int cuTensorMapEncodeTiled(void* result, MapType type, std::uint32_t rank, void* address,
                           const std::uint64_t* extents, const std::uint64_t* stride_bytes,
                           const std::uint32_t* box, const std::uint32_t* element_strides,
                           int interleave, MapSwizzle swizzle, MapPromotion promotion, int fill) {
  constexpr unsigned kElementBytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4};
  const auto invalid = [](const std::string& why) {
    return refuse(kInvalidValue, "cannot encode a tensor map: " + why);
  };
  HOST_GPU_NEEDS_CONTEXT();
  if (reinterpret_cast<std::uintptr_t>(result) % 64 != 0) return invalid("the map is misaligned");
  if (rank == 0 || rank > 5) return invalid(text("its rank is %u", rank));
  if (address == nullptr || stride_bytes == nullptr) return invalid("an argument is null");
  if (static_cast<unsigned>(type) >= std::size(kElementBytes) ||
      static_cast<unsigned>(swizzle) > 3 || static_cast<unsigned>(promotion) > 3 ||
      interleave != 0 || fill != 0 ||
      std::any_of(element_strides, element_strides + rank, [](unsigned s) { return s != 1; })) {
    return invalid("an option is invalid, or not one that the emulator models");
  }

  host_gpu::TiledMap map{.address = static_cast<unsigned char*>(address)};
  map.rank = rank;
  map.type = type;
  map.swizzle_bytes = 16 << static_cast<int>(swizzle);
  map.stride_bytes[0] = kElementBytes[static_cast<int>(type)];
  std::copy_n(stride_bytes, rank - 1, map.stride_bytes + 1);
  std::copy_n(extents, rank, map.extents);
  std::copy_n(box, rank, map.box);
  if (const std::string error = map_error(map, box); !error.empty()) return invalid(error);
  std::memcpy(result, &map, sizeof map);
  return kSuccess;
}

}  // namespace tilewire::driver
