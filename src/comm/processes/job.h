#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "support/descriptor.h"

namespace tilewire::comm {

/// This process's place among those that are to be the PEs of one world.
struct Job {
  int pe = 0;
  int n_pes = 1;
  /// The same in all of them, and in no other world on this machine.
  std::string name;
  /// The PEs on this machine, this one too, in order.
  std::vector<int> neighbours;
  /// All that they must have in common, such as Tilewire's version, in words for an error.
  std::string signature;
  /// Bounds each wait, that for the others to start too.
  double timeout_seconds = 60;
  /// Whether a PE leaves the world only as its process exits.
  bool lasts_until_exit = false;

  /// Bounds the waits that end by giving up on a process or on MPI, which a busy machine and a
  /// short timeout must not bring about.
  [[nodiscard]] double give_up_seconds() const { return std::max(timeout_seconds, 10.0); }
};

/// Throws unless `signature`, which is that of `pe`, is the job's.
void require_same_signature(const Job& job, int pe, std::string_view signature);

/// The error of a PE that has waited for `awaited` until the job's timeout.
[[noreturn]] void throw_timeout(const Job& job, const std::string& awaited);

/// What a message between two processes is about.
enum class MessageKind : std::uint8_t {
  // These three can end a wait.
  all_gather,  // a part of an all-gather on the host
  active,      // for the receiver of `sync::Transport`
  descriptor,

  put,  // requests for memory that the sender cannot map
  get,
  update,
  served,

  probe,  // deadlock detection
  idle,

  compiling,
  heartbeat,
  failed,
  abandoned,
  finished,
};

struct Message {
  int from;
  MessageKind kind;
  std::string bytes;
  Descriptor descriptor;
};

}  // namespace tilewire::comm
