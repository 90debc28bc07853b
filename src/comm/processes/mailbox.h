#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <deque>
#include <mutex>
#include <optional>

#include "comm/processes/job.h"

/// Messages between the processes of one machine, through shared memory. The types that lie there
/// are valid as all zeros.
namespace tilewire::comm {

/// Two cache lines, since processors fetch them in pairs.
inline constexpr std::size_t kApartBytes = 128;

/// Where a PE sleeps. Ringing it takes no system call unless the PE does.
class alignas(kApartBytes) Doorbell {
 public:
  /// Call `listen`, look once more at what is awaited, and then `wait`. Whoever changes that
  /// rings afterwards, so one of the two sees the other's write.
  void listen();
  void wait(std::chrono::microseconds timeout);
  void ignore() { listening_ = 0; }

  void ring();

 private:
  std::atomic<std::uint32_t> listening_;
};

/// A stream of bytes from one process to one other.
struct RingBuffer {
  static constexpr std::size_t kBytes = 128 << 10;

  alignas(kApartBytes) std::atomic<std::uint64_t> written;
  alignas(kApartBytes) std::atomic<std::uint64_t> read;
  /// The writer has more than fits, and wants to be woken when there is room.
  std::atomic<bool> overflowed;
  alignas(kApartBytes) std::array<char, kBytes> bytes;
};

/// The writing end of a ring. It never waits: what does not fit stays in a backlog. Thread-safe.
class Outbox {
 public:
  Outbox(RingBuffer& ring, Doorbell& reader) : ring_(ring), reader_(reader) {}

  /// The two parts arrive as one message.
  void send(MessageKind kind, std::string_view head, std::string_view tail);
  /// Writes what now fits of the backlog, and says whether that was all.
  bool flush();

 private:
  void write(std::string_view& bytes);
  void publish();

  RingBuffer& ring_;
  Doorbell& reader_;
  std::atomic<bool> has_backlog_ = false;
  std::mutex mutex_;  // guards all below
  std::uint64_t written_ = 0;
  std::uint64_t known_read_ = 0;  // a copy, which spares most sends a cache miss
  std::deque<std::string> backlog_;
  std::size_t sent_of_first_ = 0;
};

/// The reading end of a ring, for one thread at a time.
class Inbox {
 public:
  Inbox(RingBuffer& ring, int from, Doorbell& writer) : ring_(ring), from_(from), writer_(writer) {}

  /// The next message, once all of it has arrived.
  std::optional<Message> take();

 private:
  void read(std::string& into, std::size_t count);

  RingBuffer& ring_;
  int from_;
  Doorbell& writer_;
  std::uint64_t read_ = 0;
  std::optional<Message> partial_;
  std::size_t missing_ = 0;
};

}  // namespace tilewire::comm
