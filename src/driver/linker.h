#pragma once

#include <string>

#include "driver/library.h"

/// nvJitLink, which puts NVSHMEM's code into kernels. It is loaded on first use. Where it is
/// missing, its accessor throws one sentence with the remedy.
namespace tilewire::driver {

struct Linker {
#define TILEWIRE_FUNCTION(member, symbol, parameters) \
  Entry<int parameters, throw_nvrtc_error> member{#symbol};
#include "driver/libnvjitlink.def"
#undef TILEWIRE_FUNCTION
  unsigned major = 0;
  unsigned minor = 0;
  std::string path;
};

/// The file that TILEWIRE_LIBNVJITLINK names, or else the nvJitLink of NVRTC's major release.
const Linker& linker();

}  // namespace tilewire::driver
