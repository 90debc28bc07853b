#include "machine/block.h"

#include <algorithm>
#include <bit>

namespace host_gpu {

Thread* running = nullptr;
u64 work_done = 0;

namespace {

/// For the library's own frames, of which printing and throwing need the most.
constexpr std::size_t kStackReserve = 96 * 1024;
constexpr int kStepsPerTurn = 512;

}  // namespace

void Thread::sleep(const char* what, u32 number) {
  awaited = what;
  awaited_number = number;
  fiber.suspend();
}

void Thread::wake() { warp->ready |= 1U << lane(); }

Block::Block(Grid& grid, u64 linear_index)
    : grid(grid),
      index{static_cast<u32>(linear_index % grid.size[0]),
            static_cast<u32>(linear_index / grid.size[0] % grid.size[1]),
            static_cast<u32>(linear_index / grid.size[0] / grid.size[1])},
      shared(grid.shared_bytes, (grid.threads + kLanes - 1) / kLanes),
      warps((grid.threads + kLanes - 1) / kLanes),
      threads(grid.threads),
      threads_alive_(grid.threads) {
  for (u32 i = 0; i < grid.threads; ++i) {
    Thread& thread = threads[i];
    Warp& warp = warps[i / kLanes];
    thread.block = this;
    thread.warp = &warp;
    thread.index = i;
    thread.fiber.prepare(grid.kernel->header.stack_bytes + kStackReserve, thread_body);
    warp.index = i / kLanes;
    warp.registers = grid.kernel->header.registers;
    warp.ready = warp.alive |= 1U << thread.lane();
  }
  for (Warp& warp : warps) warp.priority = grid.random();
}

void Block::thread_body() {
  Thread& self = *running;
  Block& block = *self.block;
  try {
    block.grid.kernel->entry->run(block.grid.parameters.data());
  } catch (const Fault& fault) {
    block.fault_ = fault;
  }
  Warp& warp = *self.warp;
  warp.alive &= ~(1U << self.lane());
  // The others may have been waiting for this lane alone; one of them goes on for all.
  if (warp.gathered == warp.alive) warp.ready |= warp.gathered & -warp.gathered;
  --block.threads_alive_;
  self.fiber.suspend();
}

/// The ready warp of the highest priority. Priorities change only now and then, so one warp can get
/// as far ahead of the others as the barriers let it.
Warp* Block::choose_warp() {
  if (grid.random() % 8 == 0) warps[grid.random() % warps.size()].priority = grid.random();
  Warp* chosen = nullptr;
  for (Warp& warp : warps) {
    if (warp.ready != 0 && (chosen == nullptr || warp.priority > chosen->priority)) chosen = &warp;
  }
  return chosen;
}

bool Block::can_go_on() {
  return std::ranges::any_of(warps, &Warp::ready) || land_awaited_copy(*this);
}

void Block::run_lanes(Warp& warp) {
  const u32 order = grid.random() % kLanes;
  const u32 lanes = warp.ready;
  for (u32 i = 0; i < kLanes; ++i) {
    const u32 lane = i ^ order;
    if ((lanes >> lane & 1) == 0) continue;
    warp.ready &= ~(1U << lane);
    running = &threads[warp.index * kLanes + lane];
    running->fiber.resume();
    running = nullptr;
    if (fault_) throw *fault_;
  }
}

void Block::run_steps() {
  // A block that polls is probably waiting for another, so its time slice is short.
  for (int budget = kStepsPerTurn; budget > 0 && !finished(); --budget) {
    Warp* warp = choose_warp();
    if (warp == nullptr) {
      if (land_awaited_copy(*this)) continue;
      if (peer != nullptr && peer->can_go_on()) return;
      fault(describe_deadlock());
    }
    polled = false;
    run_lanes(*warp);
    if (polled) {
      warp->priority = grid.random() / 2;
      land_awaited_copy(*this);
      budget -= kStepsPerTurn / 16;
    }
  }
}

void Block::advance() {
  try {
    run_steps();
    if (finished()) retire();
  } catch (Fault& fault) {
    fault.message = text("kernel %s, block (%u, %u, %u): ", grid.kernel->header.entry, index[0],
                         index[1], index[2]) +
                    fault.message;
    throw;
  }
}

void Block::retire() {
  finish_products(*this);
  finish_copies(*this);
  if (peer != nullptr) peer->peer = nullptr;
  ++work_done;
}

std::string Block::describe_deadlock() const {
  std::vector<std::string> states;
  for (const Thread& thread : threads) {
    const bool alive = (thread.warp->alive >> thread.lane() & 1) != 0;
    if (!alive) {
      states.emplace_back("ended");
    } else if (thread.awaited == thread.warp->instruction) {
      states.push_back(text("wait in %s", thread.awaited));
    } else {
      states.push_back(text("wait for %s %u", thread.awaited, thread.awaited_number));
    }
  }
  std::string report = "deadlock";
  for (u32 first = 0, last = 0; first < threads.size(); first = ++last) {
    while (last + 1 < threads.size() && states[last + 1] == states[first]) ++last;
    report += text("\n  threads %u to %u ", first, last) + states[first];
    if (states[first] != "ended") report += grid.kernel->trace(threads[first].fiber.frame());
  }
  for (const auto& [address, barrier] : mbarriers) {
    if (barrier.sleepers.empty()) continue;
    report += text(
        "\n  the mbarrier at offset %u is in phase %u, and lacks %u of %u arrivals and "
        "%lld bytes",
        address - kSharedBase, barrier.phase, barrier.pending_arrivals, barrier.arrivals,
        barrier.pending_bytes);
  }
  return report;
}

}  // namespace host_gpu
