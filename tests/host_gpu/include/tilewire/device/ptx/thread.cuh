#pragma once

#include "host_gpu/instructions.h"

namespace tilewire::device {

using host_gpu::all_lanes;
using host_gpu::arrive_at_barrier;
using host_gpu::await_previous_grid;
using host_gpu::launch_next_grid;
using host_gpu::now_ns;
using host_gpu::print;
using host_gpu::shared_base;
using host_gpu::sync_warp;
using host_gpu::thread_index;

template <int kAxis>
u32 cta_index() {
  return host_gpu::block_index(kAxis);
}

inline u32 cta_count() { return host_gpu::block_count(); }

inline void sync_threads(u32 id, u32 threads) { host_gpu::sync_threads(id, threads, false); }

inline bool sync_threads_any(u32 id, u32 threads, bool predicate) {
  return host_gpu::sync_threads(id, threads, predicate);
}

// The manual does not say which lane, so this is not the first.
inline bool elect_lane() { return thread_index() % 32 == 5; }

inline u32 shuffle_xor_word(u32 value, u32 lanes) {
  return host_gpu::shuffle(value, thread_index() ^ lanes);
}

inline u32 shuffle_word(u32 value, u32 lane) { return host_gpu::shuffle(value, lane); }

template <int kRegisters>
void shrink_registers() {
  host_gpu::set_registers(kRegisters, false);
}

template <int kRegisters>
void grow_registers() {
  host_gpu::set_registers(kRegisters, true);
}

template <class T>
T opaque(T x) {
  return x;
}

inline void fail_launch(const char* message, const char* file, u32 line, const char*) {
  host_gpu::fail_launch(message, file, line);
}

inline void trap() { host_gpu::fail_launch("trap", __FILE__, __LINE__); }

}  // namespace tilewire::device
