#include "comm/team_factory.h"

#include "support/format.h"
#include "support/packing.h"

namespace tilewire::comm {
namespace {

/// The members of `parent` that share the colour of the one at `rank`.
Members members_like(const Members& parent, const std::vector<std::string_view>& colours,
                     int rank) {
  std::vector<int> pes;
  for (int other = 0; other < parent.size; ++other) {
    if (colours[other] == colours[rank]) pes.push_back(parent[other]);
  }
  const Members members{pes[0], pes.size() > 1 ? pes[1] - pes[0] : 1, static_cast<int>(pes.size())};
  for (int i = 0; i < members.size; ++i) {
    if (pes[i] == members[i]) continue;
    throw Error(ErrorKind::comm,
                format("PEs {} cannot form a team, since they are not evenly spaced", join(pes)));
  }
  return members;
}

}  // namespace

std::shared_ptr<const Team> TeamFactory::complete(Team team, const std::string& call) {
  if (const std::size_t bytes = scratch_bytes_(team); bytes > 0) {
    team.scratch_memory = heap_.allocate_zeroed(team, call, bytes);
    team.scratch = team.scratch_memory->data;
    team.scratch_copies = &team.scratch_memory->symmetric;
  }
  return std::make_shared<Team>(std::move(team));
}

std::shared_ptr<const Team> TeamFactory::split(const Team& parent, const std::string& call,
                                               const std::string& colour) {
  // As an allocation does, since the new team's scratch is one.
  heap_.reclaim(parent, call);
  // Each PE proposes an id that no other can, and a team takes that of its first member.
  const std::int32_t proposal = ++splits_ * parent.rendezvous().n_pes() + parent.pe;
  const std::vector<std::string> gathered =
      parent.run_collective(call, [&] { return pack(proposal) + colour; });
  std::vector<std::int32_t> ids;
  std::vector<std::string_view> colours;
  for (const std::string& bytes : gathered) {
    Unpacker fields(bytes);
    ids.push_back(fields.value<std::int32_t>());
    colours.push_back(fields.rest());
  }

  // Every PE checks every team, so that all throw or none does.
  Members members;
  for (int rank = 0; rank < parent.size; ++rank) {
    if (colours[rank].empty()) continue;
    const Members theirs = members_like(parent.members(), colours, rank);
    if (rank == parent.rank()) members = theirs;
  }
  if (colour.empty()) return nullptr;

  const std::int32_t id = ids[parent.members().rank_of(members.start)];
  return complete({{members.start, members.stride, members.size, id},
                   parent.world,
                   parent.collectives,
                   parent.pe},
                  call);
}

}  // namespace tilewire::comm
