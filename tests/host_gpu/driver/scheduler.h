#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "machine/fault.h"

/// Streams, and the one host thread that runs the work of every device a little at a time.
namespace host_gpu {

inline constexpr int kMaxDevices = 8;

/// A set of SMs: the whole device, or a green context.
struct Partition {
  int device = 0;
  unsigned sms = 0;
  double busy_sms = 0;  // only the scheduler's thread touches it
};

/// Something in a stream's queue.
class Work {
 public:
  virtual ~Work() = default;
  /// Does some of it, without waiting, and tells whether all is done. May throw a `Fault`.
  virtual bool advance(bool previous_done) = 0;
  /// Programmatic dependent launch needs both: the first of a kernel, the second of the next.
  [[nodiscard]] virtual bool lets_next_start() const { return false; }
  [[nodiscard]] virtual bool may_start_early() const { return false; }
};

struct Stream {
  Partition* partition = nullptr;
  bool blocking = false;  // serialised with the default stream
  std::deque<std::unique_ptr<Work>> queue;
  std::uint64_t submitted = 0;
  std::uint64_t completed = 0;
};

/// The point after the first `count` items of a stream.
struct Mark {
  const Stream* stream = nullptr;
  std::uint64_t count = 0;
};

/// Its primary context is `whole`.
struct Device {
  int ordinal = 0;
  Partition whole;
  Stream* default_stream = nullptr;
};

class Scheduler {
 public:
  static Scheduler& instance();

  Stream& create_stream(Partition& partition, bool blocking);
  Mark submit(Stream& stream, std::unique_ptr<Work> work);
  /// Later work of `stream` comes after `mark`.
  void order_after(Stream& stream, Mark mark);
  Mark end_of(Stream& stream);
  bool reached(Mark mark);
  void await(Mark mark);
  void await_all(const Device& device);

  /// From now on no work runs together with that of another process that has called this, so
  /// that memory which they share stays sequentially consistent.
  void serialise_with_other_processes();

  /// A fault drops all work, queued or running, and all that is submitted until it is taken. Unlike
  /// a card the device then goes on, so one failed test does not fail the rest.
  std::optional<Fault> take_fault();

  std::array<Device, kMaxDevices> devices;

 private:
  Scheduler();
  void run();
  void advance(Stream& stream, std::unique_lock<std::mutex>& lock);
  Mark append(Stream& stream, std::unique_ptr<Work> work);

  std::mutex mutex_;
  std::condition_variable submitted_;
  std::condition_variable completed_;
  std::vector<Stream*> streams_;
  std::optional<Fault> fault_;
  std::atomic<int> lock_file_ = -1;  // only the process that locks it runs
};

/// The value of an environment variable that holds a positive number, or else `fallback`.
unsigned setting(const char* name, unsigned fallback);

}  // namespace host_gpu
