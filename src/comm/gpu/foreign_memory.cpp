#include "comm/gpu/foreign_memory.h"

#include <algorithm>

#include "comm/gpu/memory_handles.h"
#include "support/format.h"
#include "support/packing.h"

namespace tilewire::comm {
namespace {

using driver::HandleType;
using driver::VirtualMemory;
using Pieces = std::vector<VirtualMemory::Pointer>;

/// How a buffer lies in the handles behind it. That may differ by member.
struct Placement {
  std::size_t pieces = 0;
  std::int64_t start_in_first = 0;
};

[[noreturn]] void refuse(const std::string& reason) {
  throw Error(ErrorKind::comm, reason +
                                   "; allocate it with world.empty, torch's symmetric memory, "
                                   "nvshmem_malloc or ncclMemAlloc");
}

Placement retain_pieces(driver::Gpu& gpu, Extent buffer, Pieces& pieces) {
  Placement placement;
  for (std::byte* next = buffer.start; next < buffer.start + buffer.bytes;) {
    const auto [memory, start] = VirtualMemory::mapped_at(gpu, next);
    if (!memory) {
      refuse(
          "other processes cannot map the buffer, which is not from the driver's cuMemCreate, as "
          "when it is from cudaMalloc or torch's usual allocator");
    }
    if (!memory->is_on_its_gpu()) {
      refuse(format("the memory behind the buffer is not that of cuda:{}", gpu.ordinal));
    }
    if (pieces.empty()) placement.start_in_first = distance(start, buffer.start);
    pieces.push_back(memory);
    next = start + memory->bytes();
  }
  placement.pieces = pieces.size();
  return placement;
}

/// A descriptor comes first, since a fabric handle also needs an IMEX channel at both ends.
HandleType choose_handle_type(const VirtualMemory& memory, const Team& team) {
  const bool has_descriptor = memory.can_export(HandleType::descriptor);
  const bool one_machine = team.rendezvous().are_neighbours(team);
  if (has_descriptor && one_machine) return HandleType::descriptor;
  if (memory.can_export(HandleType::fabric)) return HandleType::fabric;
  refuse(has_descriptor ? "the buffer was created without fabric handles, which other machines need"
                        : "the buffer was created with no type of handle that can be exported");
}

/// Collective: adds to each peer's pieces the one that it gives, if it gives one.
void trade_piece(const Team& team, const std::string& call, driver::Gpu& gpu,
                 const VirtualMemory* mine, std::vector<Pieces>& pieces) {
  ExportedMemory exported;
  const std::vector<std::string> handles = team.run_collective(call, [&] {
    if (mine != nullptr) exported = export_memory(*mine, choose_handle_type(*mine, team));
    return exported.handle;
  });
  team.run_collective(call, [&] {
    const std::vector<Descriptor> descriptors =
        team.rendezvous().exchange_descriptors(team.pe, team, exported.descriptor);
    for (int rank = 0; rank < team.size; ++rank) {
      if (rank == team.rank() || handles[rank].empty()) continue;
      pieces[rank].push_back(import_memory(gpu, handles[rank], descriptors[rank]));
    }
    return "";
  });
}

}  // namespace

Copies map_foreign_memory(const Team& team, const std::string& call, driver::Gpu& gpu,
                          Extent mine) {
  Pieces own;
  std::vector<Placement> placements;
  for (const std::string& bytes :
       team.run_collective(call, [&] { return pack(retain_pieces(gpu, mine, own)); })) {
    placements.push_back(unpack<Placement>(bytes));
  }

  // One at a time, so that a buffer of many pieces does not use up the process's descriptors.
  std::vector<Pieces> theirs(team.size);
  const std::size_t most = std::ranges::max(placements, {}, &Placement::pieces).pieces;
  for (std::size_t piece = 0; piece < most; ++piece) {
    trade_piece(team, call, gpu, piece < own.size() ? own[piece].get() : nullptr, theirs);
  }

  Copies copies(team.size);
  team.run_collective(call, [&] {
    for (int rank = 0; rank < team.size; ++rank) {
      if (rank == team.rank()) continue;
      const std::shared_ptr<std::byte> whole = VirtualMemory::map_in_a_row(theirs[rank]);
      copies[rank] = {whole, whole.get() + placements[rank].start_in_first};
    }
    return "";
  });
  return copies;
}

}  // namespace tilewire::comm
