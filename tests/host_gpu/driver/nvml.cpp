// The functions of NVML. It knows every GPU, whichever a process sees.

#include <cstdio>

#include "driver/api.h"

#pragma GCC visibility push(default)
extern "C" {

int nvmlInit_v2() { return 0; }

int nvmlDeviceGetHandleByUUID(const char* uuid, const void** device) {
  constexpr int kNotFound = 6;
  static const char kDevice = 0;
  *device = &kDevice;
  int length = 0;
  std::sscanf(uuid, "GPU-%*8x-%*4x-%*4x-%*4x-%*12x%n", &length);
  return length == 40 ? 0 : kNotFound;
}

int nvmlDeviceGetP2PStatus(const void* /*from*/, const void* /*to*/, int capability, int* status) {
  constexpr int kAtomics = 3;
  constexpr int kNotSupported = 5;
  *status = capability == kAtomics && !host_gpu::has_links() ? kNotSupported : 0;
  return 0;
}

}  // extern "C"
#pragma GCC visibility pop
