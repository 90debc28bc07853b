// A GPU world's memory: where it comes from, and copies to and from the host.

#include <cstring>
#include <utility>

#include "comm/gpu/gpu_world.h"
#include "support/format.h"

namespace tilewire::comm {

using driver::cuda;

void GpuWorld::make_room(const Team& team, const std::string& call, std::size_t bytes) {
  if (heap(team.pe)) heap(team.pe)->make_room(team, call, bytes);
}

World::Offer GpuWorld::allocate_memory(int pe, std::size_t bytes) {
  if (heap(pe)) return heap(pe)->allocate(bytes);
  driver::Gpu* gpu = members_[pe].gpu;
  return {{static_cast<std::byte*>(gpu->allocate(bytes)),
           [gpu](std::byte* address) { gpu->free(address); }}};
}

namespace {

void require_access(const driver::Gpu& gpu, Extent buffer) {
  const driver::ContextScope scope(gpu);
  int rights = 0;
  cuda().pointer_attribute.attempt(&rights, driver::PointerAttribute::access, buffer.start);
  if (rights == driver::kReadAndWrite) return;
  throw Error(ErrorKind::comm,
              format("cuda:{} has no access to the buffer, as when it is from a memory pool or "
                     "torch's expandable segments; allocate the array with world.empty",
                     gpu.ordinal));
}

}  // namespace

std::vector<std::shared_ptr<std::byte>> GpuWorld::map_buffers(const Team& team,
                                                              const std::string& call,
                                                              Extent mine) {
  driver::Gpu& own = *members_[team.pe].gpu;
  if (!in_one_process() && team.size > 1) return heap(team.pe)->map_buffers(team, call, mine);
  together(team, call, [&] {
    for (int rank = 0; rank < team.size; ++rank) {
      const driver::Gpu& gpu = *members_[team.members()[rank]].gpu;
      if (&gpu != &own) require_access(gpu, mine);
    }
    return "";
  });
  return {};
}

std::vector<std::shared_ptr<std::byte>> GpuWorld::map_memory(
    const Team& team, const Offer& mine, const std::vector<std::string>& handles,
    std::size_t bytes) {
  return mine.handle.empty() ? World::map_memory(team, mine, handles, bytes)
                             : heap(team.pe)->map(team, mine, handles);
}

void GpuWorld::complete_allocation(const Team& team, const std::string& call,
                                   Allocation& allocation) {
  if (heap(team.pe)) heap(team.pe)->complete(team, call, allocation);
}

std::size_t GpuWorld::segment_bytes(int pe) const {
  return heap(pe) ? heap(pe)->segment_bytes() : 0;
}

void GpuWorld::free_dropped_memory(int pe) { members_[pe].gpu->free_pending(); }

void GpuWorld::zero(int pe, std::byte* address, std::size_t bytes) {
  const driver::ContextScope scope(*members_[pe].gpu);
  if (bytes > 0) cuda().fill_bytes(address, 0, bytes, stream(pe));
}

namespace {

/// A copy of pageable memory may wait inside the driver, where it would stop other PEs from
/// launching. So copies go through a pinned buffer, a piece at a time.
constexpr std::size_t kBounceBytes = 4 << 20;

/// Calls `piece(address, offset, bytes)` for parts of the view that together fill the buffer, then
/// `full(bytes)`, and so on to the end of the view.
template <class Piece, class Full>
void for_each_piece(const ArrayView& view, Piece piece, Full full) {
  std::size_t used = 0;
  for_each_run(view, [&](std::byte* run, std::size_t left) {
    while (left > 0) {
      const std::size_t bytes = std::min(left, kBounceBytes - used);
      piece(run, used, bytes);
      run += bytes;
      left -= bytes;
      used += bytes;
      if (used == kBounceBytes) full(std::exchange(used, 0));
    }
  });
  if (used > 0) full(used);
}

}  // namespace

void GpuWorld::read(int pe, const ArrayView& from, std::byte* to) {
  await_launches(pe);
  const driver::OutsideCapture scope(*members_[pe].gpu);
  const driver::Block buffer = members_[pe].gpu->pinned_blocks.take(kBounceBytes);
  for_each_piece(
      from,
      [&](const std::byte* address, std::size_t offset, std::size_t bytes) {
        cuda().copy_to_host(buffer.get() + offset, address, bytes, stream(pe));
      },
      [&](std::size_t bytes) {
        cuda().synchronize_stream(stream(pe));
        std::memcpy(to, buffer.get(), bytes);
        to += bytes;
      });
}

void GpuWorld::write(int pe, const ArrayView& to, const std::byte* from) {
  await_launches(pe);
  const driver::OutsideCapture scope(*members_[pe].gpu);
  const driver::Block buffer = members_[pe].gpu->pinned_blocks.take(kBounceBytes);
  for_each_piece(
      to,
      [&](std::byte* address, std::size_t offset, std::size_t bytes) {
        std::memcpy(buffer.get() + offset, from, bytes);
        from += bytes;
        cuda().copy_to_device(address, buffer.get() + offset, bytes, stream(pe));
      },
      [&](std::size_t /*bytes*/) { cuda().synchronize_stream(stream(pe)); });
}

}  // namespace tilewire::comm
