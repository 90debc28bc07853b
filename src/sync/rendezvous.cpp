#include "sync/rendezvous.h"

#include "support/format.h"
#include "sync/team_ranks.h"

namespace tilewire::sync {
namespace {

std::string message_of(const std::exception_ptr& error) {
  try {
    if (error) std::rethrow_exception(error);
  } catch (const Error& known) {
    return format(": {}", known.what());
  } catch (...) {
    // Another library's exception may need a lock, such as Python's, to give its message.
  }
  return "";
}

template <class Test>
bool all_members(const ir::Team& team, Test test) {
  for (int rank = 0; rank < team.size; ++rank) {
    if (!test(member_of(team, rank))) return false;
  }
  return true;
}

}  // namespace

std::vector<int> Rendezvous::local_pes() const {
  std::vector<int> pes;
  for (int pe = 0; pe < n_pes_; ++pe) {
    if (is_local(pe)) pes.push_back(pe);
  }
  return pes;
}

bool Rendezvous::are_local(const ir::Team& team) const {
  return all_members(team, [this](int pe) { return is_local(pe); });
}

bool Rendezvous::are_neighbours(const ir::Team& team) const {
  return all_members(team, [this](int pe) { return is_neighbour(pe); });
}

bool Rendezvous::record_failure(int pe, std::exception_ptr error) noexcept {
  const std::lock_guard lock(failure_mutex_);
  if (dead_) return false;
  failure_ = {pe, std::move(error)};
  dead_ = true;
  return true;
}

void Rendezvous::fail(int pe, std::exception_ptr error) noexcept {
  if (record_failure(pe, std::move(error))) announce(failure_);
}

void Rendezvous::throw_if_dead(int pe) const {
  if (!dead_) return;
  if (failure_.pe == pe && failure_.error) std::rethrow_exception(failure_.error);
  const std::string cause =
      failure_.pe < 0 ? "the run was stopped" : format("PE {} failed", failure_.pe);
  throw Error(ErrorKind::peer_failed,
              format("PE {} stops because {}{}", pe, cause, message_of(failure_.error)));
}

}  // namespace tilewire::sync
