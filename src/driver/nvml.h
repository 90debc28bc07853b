#pragma once

#include "driver/types.h"

/// NVML, loaded on first use: the file that TILEWIRE_LIBNVML names, or the system's. Unlike the
/// CUDA driver, it knows the GPUs that CUDA_VISIBLE_DEVICES hides.
namespace tilewire::driver {

/// Whether one GPU of this machine can run atomics on the memory of another. Throws if NVML cannot
/// tell.
bool has_peer_atomics(const Uuid& from, const Uuid& to);

}  // namespace tilewire::driver
