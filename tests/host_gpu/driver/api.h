#pragma once

#include <string>

#include "driver/device.h"
#include "driver/types.h"

/// What the files that implement libcuda's functions share.
namespace host_gpu {

inline constexpr int kInvalidValue = 1;
inline constexpr int kInvalidContext = 201;

/// Returns `result`, and keeps `message` for this thread's next `cuGetErrorString`.
int refuse(int result, std::string message);
/// The result of a call that reports what kernels did wrong.
int report_fault();
bool has_context();
Stream& stream_of(tilewire::driver::Stream handle);

}  // namespace host_gpu

// The product's own table declares the functions, so a definition that differs does not compile.
#pragma GCC visibility push(default)
namespace tilewire::driver {
extern "C" {
#define TILEWIRE_FUNCTION(member, name, parameters) int name parameters;
#include "driver/libcuda.def"
#undef TILEWIRE_FUNCTION
int cuEventSynchronize(Event event);
int cuEventElapsedTime(float* milliseconds, Event start, Event end);
}
}  // namespace tilewire::driver
#pragma GCC visibility pop

#define HOST_GPU_NEEDS_CONTEXT() \
  if (!host_gpu::has_context())  \
  return host_gpu::refuse(host_gpu::kInvalidContext, "no context is current")
