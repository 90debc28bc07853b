#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

namespace tilewire {

/// A span of the user's source. Lines count from 1, and columns are UTF-8 byte offsets from 0.
struct Frame {
  std::string file;
  std::string function;
  int line = 0;
  int column = 0;
  int last_line = 0;
  int end_column = 0;
  /// The call through which this code was inlined; null in the kernel itself.
  std::shared_ptr<const Frame> caller;
};

/// Null where the place is unknown.
using Location = std::shared_ptr<const Frame>;

/// Decides the class of the exception that a Python program sees.
enum class ErrorKind : std::uint8_t {
  syntax,             // TileSyntaxError
  type,               // TileTypeError
  value,              // TileValueError
  unsupported,        // TileUnsupportedFeatureError, also for a stated limit
  internal,           // TileInternalError
  compiler_failed,    // TileCompilerExecutionError
  compiler_timeout,   // TileCompilerTimeoutError
  argument_type,      // TypeError
  argument_value,     // ValueError
  argument_overflow,  // OverflowError
  out_of_memory,      // MemoryError
  runtime,            // RuntimeError: a missing or failing driver, a failed assert_
  comm,               // comm.CommError
  comm_timeout,       // comm.CommTimeoutError
  peer_failed,        // comm.PeerFailedError
  deadlock,           // comm.DeadlockError
  race,               // comm.RaceError
  unreachable,        // comm.UnreachableError
};

/// Everything that Tilewire throws. `what()` is the message alone, without the location.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message, Location location = nullptr)
      : std::runtime_error(message), kind_(kind), location_(std::move(location)) {}

  [[nodiscard]] ErrorKind kind() const { return kind_; }
  [[nodiscard]] const Location& location() const { return location_; }

 private:
  ErrorKind kind_;
  Location location_;
};

}  // namespace tilewire
