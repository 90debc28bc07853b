#include "comm/world.h"

#include <algorithm>

#include "support/format.h"
#include "support/packing.h"
#include "tilewire/error.h"

namespace tilewire::comm {
namespace {

thread_local Pe this_threads_pe;  // in the child of a fork, its parent's
std::atomic<std::int64_t> worlds_made = 0;

/// What one PE brings to `World::together`.
struct Report {
  std::string_view call;
  std::optional<ErrorKind> error;
  std::string_view text;  // the step's result, or the error's message

  [[nodiscard]] std::string encode() const { return pack(error, call) + std::string(text); }

  static Report decode(std::string_view bytes) {
    Unpacker fields(bytes);
    const auto error = fields.value<std::optional<ErrorKind>>();
    const std::string_view call = fields.text();
    return {call, error, fields.rest()};
  }
};

}  // namespace

World::World(std::unique_ptr<Rendezvous> rendezvous)
    : serial_(worlds_made++), rendezvous_(std::move(rendezvous)), residents_(n_pes()) {}

std::vector<std::string> World::meet(const Team& team, const std::string& what, std::string bytes) {
  return rendezvous_->all_gather(team.pe, team, what, std::move(bytes), {});
}

std::vector<std::string> World::together(const Team& team, const std::string& call,
                                         const std::function<std::string()>& step) {
  std::string text;
  std::optional<ErrorKind> error_kind;
  try {
    if (step) text = step();
  } catch (const Error& error) {
    if (failure()) throw;
    error_kind = error.kind();
    text = error.what();
  }
  const Members members = team.members();
  const std::string in_team = team.id == 0 ? "" : " in the team of " + members.describe();
  const std::vector<std::string> gathered =
      meet(team, call + in_team, Report{call, error_kind, text}.encode());

  std::vector<Report> reports(gathered.size());
  std::ranges::transform(gathered, reports.begin(), Report::decode);
  for (int rank = 0; rank < members.size; ++rank) {
    if (reports[rank].call == call) continue;
    throw Error(
        ErrorKind::comm,
        format("The PEs disagree on a collective call{}: PE {} is at {}, but PE {} is at {}",
               in_team, team.pe, call, members[rank], reports[rank].call));
  }
  std::vector<std::string> results;
  for (int rank = 0; rank < members.size; ++rank) {
    const Report& report = reports[rank];
    if (report.error) {
      throw Error(*report.error, format("PE {}: {}: {}", members[rank], call, report.text));
    }
    results.emplace_back(report.text);
  }
  return results;
}

void World::barrier(const Team& team) {
  throw_if_failed(team.pe);
  together(team, team.id == 0 ? "world.barrier()" : "team.barrier()");
}

void World::throw_if_failed(int pe) {
  if (process_.is_inherited()) {
    throw Error(ErrorKind::comm, format("PE {}: its world belongs to the parent process", pe));
  }
  if (closed_) {
    throw Error(ErrorKind::comm, format("PE {}: its world ended when comm.run returned", pe));
  }
  rendezvous_->throw_if_dead(pe);
}

std::shared_ptr<const Team> World::enter(int pe) {
  this_threads_pe = {this, pe};
  residents_[pe].world = shared_from_this();
  return residents_[pe].whole_team = make_team(pe, {0, 1, n_pes()}, 0, "the start of the world");
}

void World::leave(int pe) noexcept {
  this_threads_pe = {};
  if (process_.is_inherited()) return;
  rendezvous_->finish(pe);
  residents_[pe].world.reset();
}

void World::close() {
  closed_ = true;
  for (Resident& resident : residents_) resident = {};
}

Pe current_pe() {
  const Pe pe = this_threads_pe;
  return pe.world != nullptr && pe.world->closed() ? Pe{} : pe;
}

}  // namespace tilewire::comm
