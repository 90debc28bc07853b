#pragma once

#include <string>

namespace host_gpu {

inline constexpr int kLaunchFailed = 719;
inline constexpr int kAssertionFailed = 710;

/// Thrown when a kernel breaks a rule of the machine. It ends the launch.
struct Fault {
  int result = kLaunchFailed;
  std::string message;
};

[[gnu::format(printf, 1, 2)]] std::string text(const char* format, ...);

/// Throws a `Fault` that also names the running thread, if there is one, and its line.
[[noreturn]] void fault(const std::string& message, int result = kLaunchFailed);

}  // namespace host_gpu
