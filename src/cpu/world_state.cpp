#include "cpu/world_state.h"

#include "cpu/debug_state.h"
#include "cpu/steps/collective_matcher.h"

namespace tilewire::cpu {

WorldState::WorldState(sync::Rendezvous& pes, DebugOptions debug)
    : rendezvous(pes),
      transport(pes.transport()),
      collectives(std::make_shared<CollectiveMatcher>()),
      debug_state(debug ? std::make_unique<DebugState>(pes.n_pes(), debug) : nullptr),
      traffic(pes.n_pes()) {
  if (transport == nullptr) return;
  transport->set_receiver(
      [matcher = collectives](std::string message) { matcher->receive(std::move(message)); });
}

WorldState::~WorldState() = default;

}  // namespace tilewire::cpu
