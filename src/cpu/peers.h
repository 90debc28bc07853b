#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "cpu/atomics.h"
#include "cpu/waiting.h"
#include "cpu/world.h"

namespace tilewire::cpu {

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

/// The other PEs of a world in which each is a process. Every member is thread-safe.
class Peers {
 public:
  /// Sends the two parts as one message to the `CollectiveMatcher` of `pe`, in order with earlier
  /// ones. It does not need that PE to make any call.
  virtual void post(int pe, std::string_view header, std::span<const std::byte> tile) = 0;
  /// Takes in what has arrived, which otherwise happens only every few milliseconds.
  virtual void progress() = 0;

  /// As the members of `World::State`. What `sleep` throws is the world's failure.
  virtual void sleep(const WaitCondition& condition, const InterruptPoll& poll) = 0;
  virtual void wake(int pe) = 0;
  virtual void quiet() = 0;

  /// Tells the others why the world is dead. Called once.
  virtual void announce(const World::Failure& failure) noexcept = 0;

  /// Null if this process maps the memory of `pe`.
  virtual RemoteMemory* memory_of(int pe) = 0;

 protected:
  ~Peers() = default;
};

}  // namespace tilewire::cpu
