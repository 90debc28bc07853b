#include "comm/heap/symmetric_heap.h"

#include <algorithm>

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

std::shared_ptr<const Allocation> SymmetricHeap::allocate(const Team& team, const std::string& call,
                                                          std::size_t bytes, const Fill& fill) {
  reclaim(team, call);
  const std::size_t epoch_at = (bytes + kLineBytes - 1) / kLineBytes * kLineBytes;
  const std::size_t with_epoch = epoch_at + kLineBytes;
  const auto prepare = [&](std::byte* memory) {
    backend_.zero(team.pe, memory + epoch_at, kLineBytes);
    fill(memory);
    backend_.synchronize(team.pe);
  };
  const std::shared_ptr<Allocation> allocation =
      with_epoch <= allocator_->segment_bytes() / kLeastPartsInSegment
          ? allocate_part(team, call, with_epoch, prepare)
          : allocate_whole(team, call, with_epoch, prepare);
  allocation->bytes = bytes;
  allocation->symmetric.epoch = reinterpret_cast<std::uint32_t*>(allocation->data + epoch_at);
  return allocations_.add(allocation);
}

std::shared_ptr<const Allocation> SymmetricHeap::allocate_zeroed(const Team& team,
                                                                 const std::string& call,
                                                                 std::size_t bytes) {
  return allocate(team, call, bytes, [&](std::byte* data) { backend_.zero(team.pe, data, bytes); });
}

std::shared_ptr<Allocation> SymmetricHeap::allocate_whole(const Team& team, const std::string& call,
                                                          std::size_t bytes, const Fill& fill) {
  allocator_->reserve(team, call, bytes);
  const std::shared_ptr<Allocation> allocation = share(team, call, bytes, [&] {
    ExportedMemory exported = allocator_->allocate(bytes);
    fill(exported.memory.get());
    return exported;
  });
  allocator_->complete(team, call, *allocation);
  return allocation;
}

/// The members give up an allocation at the same call, so each finds the same place for the next.
std::shared_ptr<Allocation> SymmetricHeap::allocate_part(const Team& team, const std::string& call,
                                                         std::size_t bytes, const Fill& fill) {
  Segments& segments = segments_[team.members()];
  Segments::Part found = segments.take(bytes);
  if (!found.memory) {
    found = segments.take_from_new(
        allocate_whole(team, call, allocator_->segment_bytes(), [](std::byte*) {}), bytes);
  }
  const Allocation* whole = found.segment.get();
  const std::shared_ptr<std::byte>& part = found.memory;

  const std::string place = pack(whole->id, distance(whole->data, part.get()));
  const std::vector<std::string> gathered = team.run_collective(call, [&] {
    fill(part.get());
    return propose_allocation_id(team) + place;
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
std::string SymmetricHeap::propose_allocation_id(const Team& team) {
  return pack<std::int64_t>(++proposals_ * team.rendezvous().n_pes() + team.pe);
}

std::shared_ptr<const Allocation> SymmetricHeap::register_buffer(
    const Team& team, const std::string& call, const std::function<Buffer()>& describe) {
  backend_.synchronize(team.pe);
  Buffer buffer;
  const std::vector<std::string> earlier = team.run_collective(call, [&] {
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
    const Allocation& known = *find(buffer.extent);
    keep(known);
    return known.shared_from_this();
  }

  Copies copies;
  if (team.rendezvous().are_local(team)) {
    allocator_->admit_local_buffer(team, call, buffer.extent);
  } else {
    copies = allocator_->map_remote_buffers(team, call, buffer.extent);
  }
  // The buffer has no room for an epoch word, so an empty array lends its own.
  const std::shared_ptr<const Allocation> empty = allocate(team, call, 0, [](std::byte*) {});
  const auto export_mine = [&] { return ExportedMemory{{buffer.owner, buffer.extent.start}}; };
  const std::shared_ptr<Allocation> allocation =
      share(team, call, buffer.extent.bytes, export_mine, std::move(copies));
  allocation->holds.push_back(empty);
  allocation->symmetric.epoch = empty->symmetric.epoch;
  std::shared_ptr<const void> claim;
  team.run_collective(call, [&] {
    claim = shared_.registered->claim(team.pe, buffer.extent);
    return "";
  });
  claims_.push_back(claim);
  std::shared_ptr<const Allocation> added = allocations_.add(allocation);
  keep(*added);
  return added;
}

/// Names the place in a symmetric array that `extent` already has; empty if it has none.
std::string SymmetricHeap::earlier_registration(const Team& team, Extent extent) const {
  if (const Allocation* known = find(extent)) {
    if (known->members.contain(team.members())) {
      return pack(known->id, distance(known->data, extent.start));
    }
    throw Error(ErrorKind::comm,
                format("the buffer is already symmetric among {}", known->members.describe()));
  }
  if (allocations_.overlaps(extent)) {
    throw Error(ErrorKind::comm, "a part of the buffer is already symmetric");
  }
  return "";
}

std::shared_ptr<Allocation> SymmetricHeap::share(const Team& team, const std::string& call,
                                                 std::size_t bytes,
                                                 const std::function<ExportedMemory()>& export_mine,
                                                 Copies copies) {
  const auto allocation = std::make_shared<Allocation>();
  allocation->members = team.members();
  allocation->bytes = bytes;
  allocation->peer_offsets.assign(team.rendezvous().n_pes(), ir::kNoCopy);
  allocation->peer_offsets[team.pe] = 0;
  allocation->symmetric.peer_offsets = allocation->peer_offsets;

  std::shared_ptr<void> published;
  ExportedMemory exported;
  std::vector<std::string> handles = team.run_collective(call, [&] {
    exported = export_mine();
    published = shared_.copies.publish(team.pe, exported.memory);
    return propose_allocation_id(team) + exported.handle;
  });
  allocation->id = unpack<std::int64_t>(handles.front());
  for (std::string& handle : handles) handle.erase(0, sizeof(allocation->id));
  allocation->data = exported.memory.get();
  allocation->holds.push_back(exported.memory);

  team.run_collective(call, [&] {
    if (copies.empty()) {
      copies = exported.handle.empty() ? local_copies(team)
                                       : allocator_->map(team, exported, handles, bytes);
    }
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

Copies SymmetricHeap::local_copies(const Team& team) {
  Copies copies = shared_.copies.of(team.members());
  backend_.throw_if_failed(team.pe);  // A PE withdraws its copy early only in a failed world.
  return copies;
}

void SymmetricHeap::reclaim(const Team& team, const std::string& call) {
  backend_.synchronize(team.pe);
  std::string mine;
  for (const std::int64_t id : allocations_.drops_to_report(team.members())) mine += pack(id);
  std::vector<std::int64_t> ids;
  for (std::string_view theirs : team.run_collective(call, [&] { return mine; })) {
    for (Unpacker fields(theirs); !fields.rest().empty();) {
      ids.push_back(fields.value<std::int64_t>());
    }
  }
  allocations_.note_reports(team.members(), ids);
  backend_.note_drops(team.pe, ids);
  if (team.size < team.rendezvous().n_pes()) return;
  if (!ids.empty()) team.run_collective(call);  // peers' mappings hold the memory too
  allocator_->free_dropped();
}

void SymmetricHeap::clear() {
  // The segments go first, since any thread may free a part once the table has let go of it.
  segments_.clear();
  allocations_ = {};
  claims_.clear();
}

}  // namespace tilewire::comm
