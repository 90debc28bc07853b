#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "cuda/compile.h"

namespace tilewire::runtime {

/// One compile, which gives up between its phases once `cancelled` is set. With `kLinkOption` the
/// result has no PTX, and LTO-IR in place of a cubin.
cuda::Binary run_nvrtc(const std::string& source, const std::vector<std::string>& options,
                       const std::atomic<bool>& cancelled);

/// `options`, with an architecture that NVRTC knows and whose code runs on the one asked for.
/// Throws if there is none.
std::vector<std::string> with_supported_architecture(std::vector<std::string> options);

/// The options as a C interface takes them.
std::vector<const char*> c_strings(const std::vector<std::string>& options);

/// What a compiler's pair of functions gives of its `job`.
std::string output_of(auto job, const auto& get_size, const auto& get) {
  std::size_t size = 0;
  get_size(job, &size);
  std::string output(size, '\0');
  if (size > 0) get(job, output.data());
  return output;
}

/// The same without the null at its end.
std::string text_of(auto job, const auto& get_size, const auto& get) {
  const std::string output = output_of(job, get_size, get);
  return output.substr(0, output.find('\0'));
}

}  // namespace tilewire::runtime
