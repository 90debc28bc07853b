// The symmetric heap: how the members of a team come by each other's memory, and give it back.

#include <algorithm>

#include "comm/world.h"
#include "support/format.h"
#include "support/packing.h"

namespace tilewire::comm {
namespace {

/// Each copy ends in a line of its own for the epoch word.
constexpr std::size_t kLineBytes = 256;

/// Kernels are specialised on whether this divides their own copy's address, and assume the same of
/// every peer's.
constexpr std::int64_t kSpecialisedAlignment = 16;

/// An allocation of more than this share of a segment gets memory of its own.
constexpr std::size_t kLeastPartsInSegment = 4;

void check_peer_offset(std::int64_t offset, std::size_t bytes, int peer) {
  if (static_cast<std::size_t>(std::abs(offset)) < bytes) {
    throw Error(ErrorKind::comm,
                format("its buffer overlaps that of PE {}; each PE needs its own", peer));
  }
  if (offset % kSpecialisedAlignment != 0) {
    throw Error(ErrorKind::comm, format("its buffer and that of PE {} start at different places "
                                        "within {} bytes",
                                        peer, kSpecialisedAlignment));
  }
}

}  // namespace

std::shared_ptr<const Allocation> World::allocate(const Team& team, const std::string& call,
                                                  std::size_t bytes,
                                                  const std::function<void(std::byte*)>& fill) {
  synchronize(team.pe);
  reclaim(team, call);
  const std::size_t epoch_at = (bytes + kLineBytes - 1) / kLineBytes * kLineBytes;
  const std::size_t with_epoch = epoch_at + kLineBytes;
  const auto prepare = [&](std::byte* memory) {
    zero(team.pe, memory + epoch_at, kLineBytes);
    fill(memory);
    synchronize(team.pe);
  };
  const std::shared_ptr<Allocation> allocation =
      with_epoch <= segment_bytes(team.pe) / kLeastPartsInSegment
          ? allocate_part(team, call, with_epoch, prepare)
          : allocate_whole(team, call, with_epoch, prepare);
  allocation->bytes = bytes;
  allocation->symmetric.epoch = reinterpret_cast<std::uint32_t*>(allocation->data + epoch_at);
  return residents_[team.pe].allocations.add(allocation);
}

std::shared_ptr<Allocation> World::allocate_whole(const Team& team, const std::string& call,
                                                  std::size_t bytes, const Fill& fill) {
  make_room(team, call, bytes);
  const std::shared_ptr<Allocation> allocation = share(team, call, bytes, [&] {
    Offer offer = allocate_memory(team.pe, bytes);
    fill(offer.memory.get());
    return offer;
  });
  complete_allocation(team, call, *allocation);
  return allocation;
}

/// The members give up an allocation at the same call, so each finds the same place for the next.
std::shared_ptr<Allocation> World::allocate_part(const Team& team, const std::string& call,
                                                 std::size_t bytes, const Fill& fill) {
  Segments& segments = residents_[team.pe].segments[team.members()];
  Segments::Part found = segments.take(bytes);
  if (!found.memory) {
    found = segments.take_from_new(
        allocate_whole(team, call, segment_bytes(team.pe), [](std::byte*) {}), bytes);
  }
  const Allocation* whole = found.segment.get();
  const std::shared_ptr<std::byte>& part = found.memory;

  const std::string place = pack(whole->id, distance(whole->data, part.get()));
  const std::vector<std::string> gathered = together(team, call, [&] {
    fill(part.get());
    return propose_allocation_id(team.pe) + place;
  });
  if (!std::ranges::all_of(gathered, [&](const auto& bytes) { return bytes.ends_with(place); })) {
    throw Error(ErrorKind::internal, "The PEs chose different places for " + call);
  }
  const auto allocation = std::make_shared<Allocation>(*whole);
  allocation->id = unpack<std::int64_t>(gathered.front());
  allocation->data = part.get();
  allocation->holds = {part};
  allocation->symmetric.peer_offsets = allocation->peer_offsets;
  return allocation;
}

/// No other PE can propose it, and an allocation takes that of its first member.
std::string World::propose_allocation_id(int pe) {
  return pack<std::int64_t>(++residents_[pe].offers * n_pes() + pe);
}

std::shared_ptr<const Allocation> World::adopt(const Team& team, const std::string& call,
                                               const std::function<Buffer()>& describe) {
  synchronize(team.pe);
  Buffer buffer;
  const std::vector<std::string> earlier = together(team, call, [&] {
    buffer = describe();
    return earlier_registration(team, buffer.extent);
  });
  if (std::ranges::count(earlier, earlier.front()) < team.size) {
    throw Error(ErrorKind::comm,
                format("PE {}: {}: the buffer is part of a symmetric array, but not the same part "
                       "of the same array on every PE",
                       team.pe, call));
  }
  if (!earlier.front().empty()) {
    const Allocation& known = *find(team.pe, buffer.extent);
    keep(team.pe, known);
    return known.shared_from_this();
  }

  std::vector<std::shared_ptr<std::byte>> copies = map_buffers(team, call, buffer.extent);
  // The buffer has no room for an epoch word, so an empty array lends its own.
  const std::shared_ptr<const Allocation> empty = allocate(team, call, 0, [](std::byte*) {});
  const auto offer = [&] { return Offer{{buffer.owner, buffer.extent.start}}; };
  const std::shared_ptr<Allocation> allocation =
      share(team, call, buffer.extent.bytes, offer, std::move(copies));
  allocation->holds.push_back(empty);
  allocation->symmetric.epoch = empty->symmetric.epoch;
  std::shared_ptr<const void> claim;
  together(team, call, [&] {
    claim = registered_->claim(team.pe, buffer.extent);
    return "";
  });
  residents_[team.pe].claims.push_back(claim);
  std::shared_ptr<const Allocation> added = residents_[team.pe].allocations.add(allocation);
  keep(team.pe, *added);
  return added;
}

/// Names the place in a symmetric array that `extent` already has; empty if it has none.
std::string World::earlier_registration(const Team& team, Extent extent) const {
  if (const Allocation* known = find(team.pe, extent)) {
    if (known->members.contain(team.members())) {
      return pack(known->id, distance(known->data, extent.start));
    }
    throw Error(ErrorKind::comm,
                format("the buffer is already symmetric among {}", known->members.describe()));
  }
  if (residents_[team.pe].allocations.overlaps(extent)) {
    throw Error(ErrorKind::comm, "a part of the buffer is already symmetric");
  }
  return "";
}

std::shared_ptr<Allocation> World::share(const Team& team, const std::string& call,
                                         std::size_t bytes,
                                         const std::function<Offer()>& make_offer,
                                         std::vector<std::shared_ptr<std::byte>> copies) {
  const auto allocation = std::make_shared<Allocation>();
  allocation->members = team.members();
  allocation->bytes = bytes;
  allocation->peer_offsets.assign(n_pes(), ir::kNoCopy);
  allocation->peer_offsets[team.pe] = 0;
  allocation->symmetric.peer_offsets = allocation->peer_offsets;

  const std::shared_ptr<void> withdraw(nullptr, [&](void*) { set_offered(team.pe, nullptr); });
  Offer offer;
  std::vector<std::string> handles = together(team, call, [&] {
    offer = make_offer();
    set_offered(team.pe, offer.memory);
    return propose_allocation_id(team.pe) + offer.handle;
  });
  allocation->id = unpack<std::int64_t>(handles.front());
  for (std::string& handle : handles) handle.erase(0, sizeof(allocation->id));
  allocation->data = offer.memory.get();
  allocation->holds.push_back(offer.memory);

  together(team, call, [&] {
    if (copies.empty()) copies = map_memory(team, offer, handles, bytes);
    allocation->holds.insert(allocation->holds.end(), copies.begin(), copies.end());
    for (int rank = 0; rank < team.size; ++rank) {
      const int peer = allocation->members[rank];
      if (peer == team.pe) continue;
      allocation->peer_offsets[peer] = distance(allocation->data, copies[rank].get());
      check_peer_offset(allocation->peer_offsets[peer], bytes, peer);
    }
    return "";
  });
  return allocation;
}

void World::set_offered(int pe, std::shared_ptr<std::byte> memory) {
  const std::lock_guard lock(offers_mutex_);
  residents_[pe].offered.swap(memory);
}

std::vector<std::shared_ptr<std::byte>> World::map_buffers(const Team& team,
                                                           const std::string& call,
                                                           Extent /*mine*/) {
  for (int rank = 0; rank < team.size; ++rank) {
    if (rendezvous_->is_local(team.members()[rank])) continue;
    throw Error(ErrorKind::comm,
                format("PE {}: {}: PE {} is another process, and cannot map this one's private "
                       "memory; allocate the array with world.empty",
                       team.pe, call, team.members()[rank]));
  }
  return {};
}

std::vector<std::shared_ptr<std::byte>> World::map_memory(
    const Team& team, const Offer& /*mine*/, const std::vector<std::string>& /*handles*/,
    std::size_t /*bytes*/) {
  std::vector<std::shared_ptr<std::byte>> mappings;
  {
    const std::lock_guard lock(offers_mutex_);
    for (int rank = 0; rank < team.size; ++rank) {
      mappings.push_back(residents_[team.members()[rank]].offered);
    }
  }
  throw_if_failed(team.pe);  // A PE withdraws its offer early only in a world that has failed.
  return mappings;
}

/// Forgets the allocations that all their members have given up. The PE's launches have ended.
void World::reclaim(const Team& team, const std::string& call) {
  AllocationTable& allocations = residents_[team.pe].allocations;
  std::string mine;
  for (const std::int64_t id : allocations.drops_to_report(team.members())) mine += pack(id);
  std::vector<std::int64_t> ids;
  for (std::string_view theirs : together(team, call, [&] { return mine; })) {
    for (Unpacker fields(theirs); !fields.rest().empty();) {
      ids.push_back(fields.value<std::int64_t>());
    }
  }
  allocations.note_reports(team.members(), ids);
  note_drops(team.pe, ids);
  if (team.size < n_pes()) return;
  if (!ids.empty()) together(team, call);  // peers' mappings hold the memory too
  free_dropped_memory(team.pe);
}

}  // namespace tilewire::comm
