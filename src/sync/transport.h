#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "sync/atomics.h"

namespace tilewire::sync {

/// The memory of PEs that this process cannot map. An address in it means something only to this.
class RemoteMemory {
 public:
  struct Run {
    std::byte* remote;
    std::byte* local;
    std::size_t bytes;
  };

  /// Each takes effect after this PE's earlier accesses to the same bytes. On return a put's source
  /// is free, but only `quiet` says that it has landed.
  virtual void put(int pe, std::span<const Run> runs) = 0;
  virtual void get(int pe, std::span<const Run> runs) = 0;
  /// As `apply`, and complete on return.
  virtual void update(int pe, Atomic operation, DType dtype, std::span<AtomicAccess> accesses) = 0;

 protected:
  ~RemoteMemory() = default;
};

/// How code on the host's processors reaches PEs in other processes. Every member is thread-safe.
class Transport {
 public:
  using Receiver = std::function<void(std::string message)>;

  /// An active message: the receiver on `pe` gets the two parts as one, in order with earlier
  /// messages. That PE need not make any call.
  virtual void send(int pe, std::string_view header, std::span<const std::byte> payload) = 0;
  /// It first gets the messages that have come already, and is called by one thread at a time.
  virtual void set_receiver(Receiver receiver) = 0;
  /// Takes in what has arrived, which otherwise happens only every few milliseconds.
  virtual void progress() = 0;

  /// Null if this process maps the memory of `pe`.
  virtual RemoteMemory* memory_of(int pe) = 0;
  /// Completes this process's writes to every `RemoteMemory`.
  virtual void quiet() = 0;

 protected:
  ~Transport() = default;
};

}  // namespace tilewire::sync
