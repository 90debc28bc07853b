#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <optional>

#include "comm/processes/job.h"
#include "support/descriptor.h"
#include "sync/wait.h"

namespace tilewire::comm {

/// A connection to each other PE of this machine, for what shared memory cannot do: it passes
/// descriptors, and it breaks when a process dies.
///
/// The sockets have abstract names, so they need no file, port or network interface and vanish with
/// their process. Anybody may connect to such a name, so both ends check the other's user.
class Sockets {
 public:
  static constexpr std::size_t kLongestMessage = 1 << 10;

  /// Returns once all the job's neighbours are connected. Throws if one is late, naming it, or has
  /// another signature.
  Sockets(const Job& job, const sync::InterruptPoll& poll);

  /// Thread-safe. A message to a PE that has gone is dropped: `receive` reports the loss.
  void send(int pe, std::string_view bytes, const Descriptor& descriptor) const;

  /// Hands over what has arrived, waiting at most `timeout` for something. After a PE's last
  /// message it calls `lost`, once. For one thread at a time.
  void receive(std::chrono::microseconds timeout, const std::function<void(Message)>& deliver,
               const std::function<void(int pe)>& lost);

 private:
  struct Connection {
    Descriptor socket;
    /// Readable once the process has ended, even if a child of it still holds the socket.
    Descriptor process;
    bool lost = false;
  };

  std::map<int, Connection> connections_;
};

}  // namespace tilewire::comm
