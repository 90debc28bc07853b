#pragma once

#include <cstdint>

namespace host_gpu {

/// How the emulated NVRTC's "cubin" starts. The source and then a shared object follow.
struct ImageHeader {
  static constexpr std::uint64_t kMagic = 0x3130'5453'4f48'5754;  // "TWHOST01"

  std::uint64_t magic = kMagic;
  std::uint64_t source_bytes = 0;
  std::uint64_t object_bytes = 0;
  std::uint64_t stack_bytes = 0;  // an upper bound for one thread
  std::uint32_t max_threads = 0;
  std::uint32_t registers = 0;  // what the launch bounds allow a thread
  char entry[1024] = {};
};

/// The source's name in the shared object's line table.
inline constexpr char kSourceName[] = "kernel.cu";

}  // namespace host_gpu
