#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "ir/argument.h"
#include "ir/ir.h"

/// The raw timeline, as both back ends record it. python/tilewire/_timeline turns it into a trace.
namespace tilewire::trace {

enum class Activity : std::uint8_t { compute, put, get, signal, wait };

/// The line that a span stands for.
struct Source {
  Activity activity;
  std::string kernel;
  std::string operation;
  std::string array;
  /// A signal's "add" or "set", or a wait's comparison.
  std::string how;
  std::string file;
  int line = 0;

  static Source of(Activity activity, std::string kernel, ir::OpCode code,
                   const ir::Attributes& attributes, std::string array, const Location& location);

  auto operator<=>(const Source&) const = default;
};

/// What one worker, a CPU thread or a CTA, did for a while. All fields are 64 bits wide, so that
/// NumPy reads it as a row.
struct Span {
  std::int64_t begin = 0;  // in nanoseconds since 1970
  std::int64_t end = 0;
  /// When a wait began. Until `begin`, the worker had other work.
  std::int64_t since = 0;
  std::int64_t source = 0;
  std::int64_t pe = 0;
  std::int64_t worker = 0;
  /// 1 for a CTA's producer warps.
  std::int64_t role = 0;
  std::int64_t launch = 0;
  std::int64_t block = 0;
  /// The PE whose memory is touched, and the flag there; -1 where there is none.
  std::int64_t peer = -1;
  std::int64_t allocation = -1;
  std::int64_t offset = 0;
  std::int64_t value = 0;
  /// The flag's value when the wait ended.
  std::int64_t seen = 0;
};

/// Collects spans from any thread.
class Recorder {
 public:
  struct Contents {
    std::vector<Source> sources;
    std::vector<Span> spans;
    std::int64_t dropped = 0;
  };

  /// Bounds the memory of a recording, and the size of its file.
  static constexpr std::size_t kMostSpans = std::size_t{1} << 20;

  std::int64_t number_of(const Source& source);
  std::int64_t next_launch();
  void add(const std::vector<Span>& spans, std::int64_t dropped = 0);
  Contents take();

 private:
  std::mutex mutex_;
  std::map<Source, std::int64_t> numbers_;
  std::int64_t launches_ = 0;
  Contents contents_;
};

/// One launch that is being recorded.
struct Recording {
  /// A symmetric allocation, by which PEs and processes agree on which flag is which.
  struct Allocation {
    const std::byte* data;  // of this PE's copy
    std::size_t bytes;
    std::int64_t id;
    std::vector<std::int64_t> peer_offsets;  // by PE; `ir::kNoCopy` where there is none
  };

  std::shared_ptr<Recorder> recorder;
  std::int64_t launch = 0;
  std::vector<Allocation> allocations;

  /// Sets the span's peer, allocation and offset, if `address` is in some PE's copy.
  void locate(Span& span, const std::byte* address) const;
};

/// Nanoseconds since 1970, by a clock that never jumps within a process.
std::int64_t now();

}  // namespace tilewire::trace
