#include "comm/world.h"

#include <algorithm>

#include "support/format.h"
#include "tilewire/error.h"

namespace tilewire::comm {
namespace {

/// Each copy ends in a line of its own for the epoch word.
constexpr std::size_t kLineBytes = 256;

thread_local Pe this_threads_pe;

int checked_pe_count(int n_pes) {
  if (n_pes < 1 || n_pes > kMaxPes) {
    throw Error(ErrorKind::argument_value,
                format("n_pes must be from 1 to {}, not {}", kMaxPes, n_pes));
  }
  return n_pes;
}

}  // namespace

World::World(int n_pes, double timeout_seconds)
    : threads_(checked_pe_count(n_pes), timeout_seconds), members_(n_pes) {}

void World::agree(int pe, const std::string& call) {
  const unsigned turn = members_[pe].agreements++ % 2;
  members_[pe].calls[turn] = call;
  meet(pe, call);
  for (int other = 0; other < n_pes(); ++other) {
    const std::string& theirs = members_[other].calls[turn];
    if (theirs == call) continue;
    throw Error(ErrorKind::comm,
                format("The PEs disagree on a collective call: PE {} is at {}, but PE {} is at {}",
                       pe, call, other, theirs));
  }
}

std::shared_ptr<Allocation> World::make_allocation(std::size_t bytes) {
  const std::size_t epoch_at = (bytes + kLineBytes - 1) / kLineBytes * kLineBytes;
  auto allocation = std::make_shared<Allocation>();
  allocation->bytes = bytes;
  allocation->copies.resize(n_pes());
  for (int pe = 0; pe < n_pes(); ++pe) {
    allocation->copies[pe].memory = allocate_memory(pe, epoch_at + kLineBytes);
  }
  const auto address = [](const Copy& copy) {
    return reinterpret_cast<std::intptr_t>(copy.memory.get());
  };
  for (Copy& copy : allocation->copies) {
    for (const Copy& peer : allocation->copies) {
      copy.peer_offsets.push_back(address(peer) - address(copy));
    }
    copy.symmetric = {copy.peer_offsets,
                      reinterpret_cast<std::uint32_t*>(copy.memory.get() + epoch_at)};
  }
  return allocation;
}

void World::reclaim() {
  std::erase_if(allocations_, [&](const std::shared_ptr<const Allocation>& allocation) {
    if (allocation.use_count() > 1) return false;
    for (int pe = 0; pe < n_pes(); ++pe) {
      members_[pe].by_address.erase(allocation->copies[pe].memory.get());
    }
    return true;
  });
  free_dropped_memory();
}

std::shared_ptr<const Allocation> World::allocate(int pe, const std::string& call,
                                                  std::size_t bytes,
                                                  const std::function<void(std::byte*)>& fill) {
  synchronize(pe);
  agree(pe, call);
  if (pe == 0) {
    allocation_error_ = nullptr;
    try {
      reclaim();
      allocations_.push_back(make_allocation(bytes));
    } catch (const Error& error) {
      allocation_error_ =
          std::make_exception_ptr(Error(error.kind(), format("{}: {}", call, error.what())));
    }
  }
  meet(pe, call);
  if (allocation_error_) std::rethrow_exception(allocation_error_);

  std::shared_ptr<const Allocation> allocation = allocations_.back();
  const Copy& mine = allocation->copies[pe];
  members_[pe].by_address[mine.memory.get()] = allocation.get();
  zero(pe, reinterpret_cast<std::byte*>(mine.symmetric.epoch), kLineBytes);
  fill(mine.memory.get());
  synchronize(pe);
  meet(pe, call);
  return allocation;
}

const Allocation* World::find(int pe, const void* address) const {
  const auto* byte = static_cast<const std::byte*>(address);
  const auto& by_address = members_[pe].by_address;
  const auto after = by_address.upper_bound(byte);
  if (after == by_address.begin()) return nullptr;
  const auto& [start, allocation] = *std::prev(after);
  // An empty view may start at the very end.
  return byte <= start + allocation->bytes ? allocation : nullptr;
}

void World::barrier(int pe) {
  throw_if_failed(pe);
  agree(pe, "world.barrier()");
}

void World::throw_if_failed(int pe) {
  if (closed_) {
    throw Error(ErrorKind::comm, format("PE {}: its world ended when comm.run returned", pe));
  }
  threads_.throw_if_dead(pe);
}

void World::enter(int pe) { this_threads_pe = {this, pe}; }

void World::leave(int pe) noexcept {
  this_threads_pe = {};
  threads_.finish(pe);
}

void World::close() {
  closed_ = true;
  for (Member& member : members_) member.by_address.clear();
  allocations_.clear();
}

Pe current_pe() { return this_threads_pe; }

void for_each_run(const ArrayView& view, const std::function<void(std::byte*, std::size_t)>& copy) {
  if (std::ranges::count(view.shape, 0) > 0) return;
  const std::int64_t width = byte_width(view.dtype);
  std::size_t outer = view.shape.size();
  std::int64_t run = 1;
  while (outer > 0 && (view.shape[outer - 1] == 1 || view.strides[outer - 1] == run)) {
    run *= view.shape[--outer];
  }
  const auto visit = [&](const auto& self, std::size_t axis, std::byte* at) -> void {
    if (axis == outer) return copy(at, run * width);
    for (std::int64_t i = 0; i < view.shape[axis]; ++i) {
      self(self, axis + 1, at + i * view.strides[axis] * width);
    }
  };
  visit(visit, 0, view.data);
}

}  // namespace tilewire::comm
