#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "comm/processes/job.h"
#include "sync/transport.h"
#include "sync/wait.h"

namespace tilewire::comm {

/// One-sided access to the memory of PEs on other machines, by the owner's addresses. Every member
/// is thread-safe.
class Window {
 public:
  using Runs = std::span<const sync::RemoteMemory::Run>;

  /// What an access throws once the job's timeout has passed, or its network has a loss to tell.
  struct Unanswered : std::exception {
    explicit Unanswered(int silent) : pe(silent) {}
    /// May be that of an earlier access, which still blocks the window.
    int pe;
  };

  /// Lets the others reach `memory` for as long as the result, which also owns it, is held.
  virtual std::shared_ptr<std::byte> expose(std::shared_ptr<std::byte> memory,
                                            std::size_t bytes) = 0;

  /// As in `sync::RemoteMemory`.
  virtual void put(int pe, Runs runs) = 0;
  virtual void get(int pe, Runs runs) = 0;
  /// Returns once this process's puts to `pe` have landed.
  virtual void complete(int pe) = 0;

 protected:
  ~Window() = default;
};

/// How a PE leaves a network.
enum class Shutdown : std::uint8_t {
  in_order,     // every PE has finished
  after_error,  // likewise, but the program of one has ended in an error, and its process may too
  alone,        // some PE has not, so nothing may wait
};

/// Another library's way of carrying bytes between the processes of a job. Every member is
/// thread-safe.
class Network {
 public:
  static constexpr int kAnyone = -1;

  struct Packet {
    int from;
    std::string bytes;
    /// Not a packet, but word that `from` cannot be reached. `bytes` says why.
    bool is_loss = false;
  };

  virtual ~Network() = default;

  /// Such as "MPI messages".
  [[nodiscard]] virtual std::string describe() const = 0;

  /// `bytes` is not empty. Packets to one PE arrive in order. Neither call throws because a peer
  /// has gone, or waits for one but for the rest of a packet that has begun to arrive. A loss comes
  /// once, and only to a call for `kAnyone`.
  virtual void send(int pe, std::string bytes) = 0;
  virtual std::optional<Packet> receive(int from) = 0;

  /// Collective. Null if the library offers none.
  virtual Window* open_window() { return nullptr; }

  virtual void close(Shutdown /*how*/) noexcept {}
};

/// Gives `job` its name and neighbours, by a first packet from each PE to each. Throws if a PE is
/// late, naming it, or has another signature.
void exchange_greetings(Job& job, Network& network, const sync::InterruptPoll& poll);

}  // namespace tilewire::comm
