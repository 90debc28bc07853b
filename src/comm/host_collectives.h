#pragma once

#include <functional>
#include <string>
#include <vector>

#include "comm/team.h"
#include "sync/rendezvous.h"

namespace tilewire::comm {

/// The collective calls of PEs' hosts. Each ends the same way on all members of its team, so that
/// a program can catch an error and go on. Thread-safe.
class HostCollectives {
 public:
  /// As `sync::Rendezvous::all_gather`, with whatever a back end must do around it.
  using AllGather = std::function<std::vector<std::string>(const Team&, const std::string& what,
                                                           std::string bytes)>;

  HostCollectives(sync::Rendezvous& rendezvous, AllGather all_gather)
      : rendezvous_(rendezvous), all_gather_(std::move(all_gather)) {}

  [[nodiscard]] sync::Rendezvous& rendezvous() const { return rendezvous_; }

  /// Runs `step`, if there is one, and all-gathers what each member's gave. `call` is what the user
  /// asked for. If it differs between members, or the step of one throws an `Error`, this throws on
  /// all, and the world lives.
  [[nodiscard]] std::vector<std::string> run(const Team& team, const std::string& call,
                                             const std::function<std::string()>& step) const;

 private:
  sync::Rendezvous& rendezvous_;
  AllGather all_gather_;
};

}  // namespace tilewire::comm
