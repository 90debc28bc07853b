#include "comm/world.h"

#include <functional>

#include "support/format.h"
#include "tilewire/error.h"

namespace tilewire::comm {
namespace {

thread_local Pe this_threads_pe;  // in the child of a fork, its parent's
std::atomic<std::int64_t> worlds_made = 0;

}  // namespace

World::World(std::unique_ptr<sync::Rendezvous> rendezvous)
    : serial_(worlds_made++),
      rendezvous_(std::move(rendezvous)),
      collectives_(*rendezvous_, std::bind_front(&World::all_gather, this)),
      shared_by_heaps_{LocalCopies(n_pes())},
      local_(n_pes()) {}

std::vector<std::string> World::all_gather(const Team& team, const std::string& what,
                                           std::string bytes) {
  return rendezvous_->all_gather(team.pe, team, what, std::move(bytes), {});
}

void World::barrier(const Team& team) {
  throw_if_failed(team.pe);
  team.run_collective(team.id == 0 ? "world.barrier()" : "team.barrier()");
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
  return admit(pe);
}

std::shared_ptr<const Team> World::admit(int pe) {
  const Team everyone{{.size = n_pes()}, this, &collectives_, pe};
  SymmetricHeap::Backend& backend = *this;
  LocalPe& local = local_[pe];
  local.heap = std::make_unique<SymmetricHeap>(attach(everyone), backend, shared_by_heaps_);
  local.teams =
      std::make_unique<TeamFactory>(*local.heap, std::bind_front(&World::scratch_bytes, this));
  local.world = shared_from_this();
  return local.whole_team = local.teams->complete(everyone, "the start of the world");
}

void World::leave(int pe) noexcept {
  if (this_threads_pe.world == this) this_threads_pe = {};
  if (process_.is_inherited()) return;
  rendezvous_->finish(pe);
  local_[pe].world.reset();
}

void World::close() {
  closed_ = true;
  for (LocalPe& local : local_) {
    local.whole_team.reset();
    if (local.heap) local.heap->clear();
    local.world.reset();
  }
}

Pe current_pe() {
  const Pe pe = this_threads_pe;
  return pe.world != nullptr && pe.world->closed() ? Pe{} : pe;
}

}  // namespace tilewire::comm
