#pragma once

#include <memory>
#include <vector>

#include "cpu/debug_options.h"
#include "sync/rendezvous.h"
#include "sync/transport.h"

namespace tilewire::cpu {

class CollectiveMatcher;
class DebugState;
struct Traffic;

/// What the launches of one world share within a process.
struct WorldState {
  /// With `debug`, all the PEs must be threads of this process.
  explicit WorldState(sync::Rendezvous& pes, DebugOptions debug = {});
  ~WorldState();

  /// Completes this process's writes to the memory of PEs that it cannot map.
  void quiet() const {
    if (transport != nullptr) transport->quiet();
  }

  sync::Rendezvous& rendezvous;
  /// Null unless the other PEs are processes.
  sync::Transport* const transport;
  /// The transport shares it, since messages may come for as long as that lasts.
  const std::shared_ptr<CollectiveMatcher> collectives;
  /// Null unless the world is checked or seeded.
  const std::unique_ptr<DebugState> debug_state;
  /// By PE: where its launches add what they move, or null. Only its own thread touches an entry.
  std::vector<std::shared_ptr<Traffic>> traffic;
};

}  // namespace tilewire::cpu
