// The instructions of ptx/thread.cuh.

#include <unistd.h>

#include <bit>
#include <chrono>
#include <cstdarg>
#include <cstdio>
#include <utility>

#include "machine/block.h"

namespace host_gpu {

u32 thread_index() { return running->index; }
u32 block_index(int axis) { return running->block->index[axis]; }
u32 block_count() { return running->block->grid.size[0]; }
u32 shared_base() { return kSharedBase; }

void poll() {
  running->block->polled = true;
  running->wake();
  running->fiber.suspend();
}

namespace {

/// The running thread stands for its warp.
bool meet_at_barrier(u32 id, u32 threads, bool any, bool waits = true) {
  Thread& self = *running;
  Block& block = *self.block;
  if (id >= block.barriers.size() || threads % kLanes != 0 || threads == 0 ||
      threads > block.warps.size() * kLanes) {
    fault(text("there is no barrier %u of %u threads in a block of %u", id, threads,
               block.grid.threads));
  }
  NamedBarrier& barrier = block.barriers[id];
  if (barrier.arrived_warps != 0 && barrier.threads != threads) {
    fault(
        text("barrier %u is used for %u threads and for %u at once", id, barrier.threads, threads));
  }
  barrier.threads = threads;
  barrier.any |= any;
  block.shared.release(self.warp->index, barrier.clock);
  if ((barrier.arrived_warps >> self.warp->index & 1U) != 0)
    fault(text("a warp arrives at barrier %u twice before it completes", id));
  barrier.arrived_warps |= 1U << self.warp->index;
  if (waits) barrier.sleepers.push_back(&self);
  if (std::popcount(barrier.arrived_warps) * kLanes < threads) {
    if (waits) self.sleep("barrier", id);
    return self.warp->barrier_result;
  }
  for (Thread* thread : barrier.sleepers) {
    block.shared.acquire(thread->warp->index, barrier.clock);
    thread->warp->barrier_result = barrier.any;
    if (thread != &self) thread->wake();
  }
  barrier = {};
  return self.warp->barrier_result;
}

}  // namespace

bool sync_threads(u32 id, u32 threads, bool predicate) {
  struct Operands {
    u32 id, threads;
    bool predicate;
  } mine{id, threads, predicate};
  converge("bar.sync", mine, [&](auto lane) {
    const u32 alive = running->warp->alive;
    bool any = false;
    for (u32 i = 0; i < kLanes; ++i) {
      if ((alive >> i & 1) == 0) continue;
      if (lane(i).id != id || lane(i).threads != threads) fault("lanes name different barriers");
      any |= lane(i).predicate;
    }
    any = meet_at_barrier(id, threads, any);
    for (u32 i = 0; i < kLanes; ++i) {
      if ((alive >> i & 1) != 0) lane(i).predicate = any;
    }
  });
  return mine.predicate;
}

void arrive_at_barrier(u32 id, u32 threads) {
  converge("bar.arrive", [&] { meet_at_barrier(id, threads, false, false); });
}

Block& cluster_peer_block() {
  if (running->block->peer == nullptr) fault("the block has no peer, or that has ended");
  return *running->block->peer;
}

bool has_cluster_peer() { return running->block->grid.cluster_blocks == 2; }

void sync_cluster() {
  Block& block = *running->block;
  Block& peer = cluster_peer_block();
  block.at_cluster_barrier.push_back(running);
  if (block.at_cluster_barrier.size() + peer.at_cluster_barrier.size() < 2 * block.threads.size())
    return running->sleep("the cluster's barrier", 0);
  block.at_cluster_barrier.pop_back();
  for (Block* each : {&block, &peer}) {
    for (Thread* thread : std::exchange(each->at_cluster_barrier, {})) thread->wake();
  }
}

void sync_warp() {
  converge("bar.warp.sync", [] {});
}

u32 shuffle(u32 value, u32 source) {
  struct Operands {
    u32 value, source, result;
  } mine{value, source % kLanes, 0};
  converge("shfl.sync", mine, [](auto lane) {
    const u32 alive = running->warp->alive;
    for (u32 i = 0; i < kLanes; ++i) {
      if ((alive >> i & 1) != 0) lane(i).result = lane(lane(i).source).value;
    }
  });
  return mine.result;
}

bool all_lanes(bool predicate) {
  converge("vote.sync", predicate, [](auto lane) {
    const u32 alive = running->warp->alive;
    bool all = true;
    for (u32 i = 0; i < kLanes; ++i) all = all && ((alive >> i & 1) == 0 || lane(i));
    for (u32 i = 0; i < kLanes; ++i) {
      if ((alive >> i & 1) != 0) lane(i) = all;
    }
  });
  return predicate;
}

void set_registers(u32 registers, bool grow) {
  converge("setmaxnreg", [&] {
    Thread& self = *running;
    Block& block = *self.block;
    const u32 before = self.warp->registers;
    if (registers % 8 != 0 || registers < 24 || registers > 256 ||
        (grow ? registers < before : registers > before)) {
      fault(text("setmaxnreg cannot %s from %u registers to %u", grow ? "grow" : "shrink", before,
                 registers));
    }
    while (block.spare_registers + before < registers) {
      block.register_sleepers.push_back(&self);
      self.sleep("spare registers, to have", registers);
    }
    block.spare_registers += before - registers;
    self.warp->registers = registers;
    for (Thread* thread : block.register_sleepers) thread->wake();
    block.register_sleepers.clear();
  });
}

u64 now_ns() {
  poll();
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void await_previous_grid() {
  while (!running->block->grid.previous_grid_done) poll();
}

void launch_next_grid() { running->block->let_next_grid_start = true; }

void print(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vdprintf(STDOUT_FILENO, format, arguments);
  va_end(arguments);
}

void fail_launch(const char* message, const char* file, u32 line) {
  fault(text("%s:%u: assertion failed: %s", file, line, message), kAssertionFailed);
}

void break_assumption() { fault("the condition of a __builtin_assume is false"); }

}  // namespace host_gpu
