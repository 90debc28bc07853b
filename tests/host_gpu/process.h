#pragma once

#include <string>
#include <vector>

namespace host_gpu {

struct ProcessResult {
  bool succeeded = false;
  std::string output;  // standard output and error together
};

/// Runs a program to its end, with no shell.
ProcessResult run_process(const std::vector<std::string>& arguments);

}  // namespace host_gpu
