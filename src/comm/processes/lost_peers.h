#pragma once

#include <list>
#include <optional>
#include <set>

#include "comm/processes/network.h"

namespace tilewire::comm {

/// The PEs that a network can no longer reach. Not thread-safe.
class LostPeers {
 public:
  /// Only the first reason for a PE counts.
  void add(int pe, const std::string& reason) {
    if (pes_.insert(pe).second) unreported_.push_back({pe, reason, /*is_loss=*/true});
  }

  [[nodiscard]] bool contains(int pe) const { return pes_.contains(pe); }
  [[nodiscard]] bool empty() const { return pes_.empty(); }

  /// Gives word of each loss once.
  std::optional<Network::Packet> take_report() {
    if (unreported_.empty()) return std::nullopt;
    Network::Packet loss = std::move(unreported_.front());
    unreported_.pop_front();
    return loss;
  }

 private:
  std::set<int> pes_;
  std::list<Network::Packet> unreported_;
};

}  // namespace tilewire::comm
