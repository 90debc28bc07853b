#pragma once

#include <string>

#include "driver/scheduler.h"
#include "driver/types.h"

/// What the files that implement libcuda's functions share.
namespace host_gpu {

inline constexpr int kInvalidValue = 1;
inline constexpr int kInvalidContext = 201;
inline constexpr int kInvalidHandle = 400;

/// Returns `result`, and keeps `message` for this thread's next `cuGetErrorString`.
int refuse(int result, std::string message);
/// The result of a call that reports what kernels did wrong.
int report_fault();
bool has_context();
/// That of the current context, or the first.
Device& current_device();
/// The part of that device on which the current context runs.
Partition& current_partition();
int check_device(int ordinal);

// What kind of machine it is. These read the environment each time, so that a test can change it.
int device_count();
/// Whether the devices can reach each other's memory.
bool has_links();
bool has_multicast();
bool has_fabric();
/// For whom a NIC's writes are consistent, in the driver's numbers.
inline constexpr unsigned kOrderedForAllDevices = 200;
inline unsigned rdma_ordering() {
  return setting("TILEWIRE_HOST_GPU_RDMA_ORDERING", kOrderedForAllDevices);
}

Stream& stream_of(tilewire::driver::Stream handle);

}  // namespace host_gpu

// The product's own table declares the functions, so a definition that differs does not compile.
#pragma GCC visibility push(default)
namespace tilewire::driver {
extern "C" {
#define TILEWIRE_FUNCTION(member, name, parameters) int name parameters;
#include "driver/libcuda.def"
#undef TILEWIRE_FUNCTION
int cuStreamBeginCapture_v2(Stream stream, CaptureMode mode);
int cuStreamEndCapture(Stream stream, Graph* graph);
int cuGraphInstantiateWithFlags(Graph* executable, Graph graph, unsigned long long flags);
int cuGraphLaunch(Graph executable, Stream stream);
int cuGraphDestroy(Graph graph);
int cuGraphExecDestroy(Graph executable);
}
}  // namespace tilewire::driver
#pragma GCC visibility pop

#define HOST_GPU_NEEDS_CONTEXT() \
  if (!host_gpu::has_context())  \
  return host_gpu::refuse(host_gpu::kInvalidContext, "no context is current")
