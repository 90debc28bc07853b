#pragma once

#include <string>

#include "driver/types.h"

/// libcuda and NVRTC, each loaded on first use. Where one is missing, its accessor throws one
/// sentence with the remedy.
namespace tilewire::driver {

[[noreturn]] void throw_missing(const char* function);
[[noreturn]] void throw_cuda_error(const char* function, int result);
[[noreturn]] void throw_nvrtc_error(const char* function, int result);

/// One function of a library. Calling it throws unless it succeeds.
template <class Signature, auto& kThrow>
struct Entry;

template <class... Parameters, auto& kThrow>
struct Entry<int(Parameters...), kThrow> {
  const char* name;
  int (*address)(Parameters...) = nullptr;  // null in a library too old to have it

  void operator()(Parameters... arguments) const { check(attempt(arguments...)); }

  /// Returns the result for the caller to judge.
  int attempt(Parameters... arguments) const {
    if (!address) [[unlikely]]
      throw_missing(name);
    return address(arguments...);
  }

  void check(int result) const {
    if (result != kSuccess) [[unlikely]]
      kThrow(name, result);
  }
};

struct Cuda {
#define TILEWIRE_FUNCTION(member, symbol, parameters) \
  Entry<int parameters, throw_cuda_error> member{#symbol};
#include "driver/libcuda.def"
#undef TILEWIRE_FUNCTION
  /// Whether other libraries of the process use this driver too, so that streams can be shared.
  bool is_system_driver = false;
};

struct Nvrtc {
#define TILEWIRE_FUNCTION(member, symbol, parameters) \
  Entry<int parameters, throw_nvrtc_error> member{#symbol};
#include "driver/libnvrtc.def"
#undef TILEWIRE_FUNCTION
  int major = 0;
  int minor = 0;
  std::string path;
};

/// The initialised driver: the file that TILEWIRE_LIBCUDA names, or the system's.
const Cuda& cuda();

/// False where there is no driver, or it sees no GPU. Throws for a driver that is too old or cannot
/// start, since its machine is meant to run on GPUs.
bool has_gpu();

/// The file that TILEWIRE_LIBNVRTC names; or else the newest major release that the driver can
/// serve, from NVIDIA's wheels, a toolkit or the library path, in that order. It is 12.6 or later.
const Nvrtc& nvrtc();

/// The name on PyPI of one of CUDA's libraries, such as "cuda-nvrtc", for a major release.
std::string wheel_name(const char* library, int major);

}  // namespace tilewire::driver
