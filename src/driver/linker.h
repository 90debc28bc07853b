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

/// The file that TILEWIRE_LIBNVJITLINK names, or else an nvJitLink of NVRTC's major release that is
/// at least as new.
const Linker& linker();

/// What to install for an NVSHMEM that links with the kernels of this NVRTC. The wheels for CUDA 12
/// and 13 hold the same files, so the wrong one overwrites the right one.
std::string nvshmem_extra();

}  // namespace tilewire::driver
