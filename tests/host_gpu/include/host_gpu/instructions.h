#pragma once

#include "tilewire/device/abi.h"

/// The machine, as a kernel sees it: the emulated libcuda exports these, and the emulated versions
/// of the headers in ptx/ call them. Each acts for the running thread. Includes nothing of the
/// standard library, since every kernel compiles it.
#pragma GCC visibility push(default)
namespace host_gpu {

using tilewire::device::i32;
using tilewire::device::i64;
using tilewire::device::TensorMap;
using tilewire::device::u16;
using tilewire::device::u32;
using tilewire::device::u64;
using tilewire::device::u8;

/// What a kernel's shared object exports as `host_gpu_entry`.
struct Entry {
  void (*run)(void* const* parameters);
  const u32* parameter_sizes;  // ends with a zero
};

// ---- Threads

u32 thread_index();
u32 block_index(int axis);
u32 block_count();
u32 shared_base();
bool sync_threads(u32 id, u32 threads, bool predicate);
void arrive_at_barrier(u32 id, u32 threads);
void sync_warp();
u32 shuffle(u32 value, u32 lane);
bool all_lanes(bool predicate);
void set_registers(u32 registers, bool grow);
u64 now_ns();
void await_previous_grid();
void launch_next_grid();
void print(const char* format, ...);
void fail_launch(const char* message, const char* file, u32 line);
void break_assumption();

// ---- Memory

void load_global(void* value, const void* address, u32 bytes);
void store_global(void* address, const void* value, u32 bytes);
/// Two 64-bit words, in either order, and now and then with other threads' accesses between them.
void store_torn(void* address, const u64* words);
/// The unicast address of one of the copies behind a multicast address; null after the last.
void* multicast_copy(const void* address, u32 bytes, u32 copy);
/// Lets other threads run, as before any access that may be polling. Nothing runs between two
/// instructions otherwise, so a load and a store after this are one atomic step.
void poll();
void load_shared(void* value, u32 address, u32 bytes);
void store_shared(u32 address, const void* value, u32 bytes);
u32 load_shared_relaxed(u32 address);
void store_shared_relaxed(u32 address, u32 word);
void load_matrices(u32* words, u32 row_address, bool transposed);
void store_matrices(u32 row_address, const u32* words, bool transposed);

// ---- Asynchronous copies

void mbarrier_init(u32 barrier, u32 arrivals);
void mbarrier_arrive(u32 barrier, u32 expected_bytes);
void mbarrier_wait(u32 barrier, u32 parity);
void copy_async(u32 destination, const void* source, u32 valid_bytes);
void arrive_after_copies(u32 barrier);
void await_copies();
void fence_async_shared();
void tma_load(u32 destination, const TensorMap* map, const i32* at, int rank, u32 barrier);
void tma_store(const TensorMap* map, const i32* at, int rank, u32 source);
void tma_add(const TensorMap* map, const i32* at, int rank, u32 source);
void bulk_load(u32 destination, const void* source, u32 bytes, u32 barrier);
void bulk_store(void* destination, u32 source, u32 bytes);
void commit_stores();
void await_stores(u32 pending_groups, bool sources_only);

// ---- Clusters of two

bool has_cluster_peer();
void sync_cluster();
void arrive_in_cluster_peer(u32 barrier);
void store_in_cluster_peer(u32 address, const u32* words, u32 barrier);
void tma_load_multicast(u32 destination, const TensorMap* map, const i32* at, int rank,
                        u32 barrier);

// ---- Tensor maps

enum class MapField { address, extent, stride };

void replace_in_map(TensorMap* map, MapField field, int axis, u64 value);
void replace_in_map(u32 address, MapField field, int axis, u64 value);
void release_map(TensorMap* map);
void release_map(TensorMap* destination, u32 source);
void acquire_map(const TensorMap* map);

// ---- Tensor cores

enum class Input { f16, bf16, tf32, e4m3, e5m2, s8, u8 };

struct Wgmma {
  int n;
  Input a_type, b_type;
  bool transpose_a, transpose_b, adds;
  void* d;
  const u32* a_words;  // null if A is in shared memory
  u64 a_descriptor, b_descriptor;
};

void mma_sync(Input a_type, Input b_type, void* d, const u32* a, const u32* b);
void wgmma_fence();
void wgmma(const Wgmma& operands);
void wgmma_commit();
void wgmma_wait(u32 pending_groups);
void pin(void* word);

// ---- Arithmetic

enum class Operation { add, sub, mul, div, sqrt, fma, convert };
enum class Direction { nearest, zero, down, up };

/// An IEEE operation, in double or in float. Only `convert` has operands wider than its result.
double compute(Operation operation, Direction direction, bool as_float, double x, double y = 0,
               double z = 0);
float decode(Input type, u32 bits);
/// To nearest-even. The 8-bit floats saturate.
u32 encode(Input type, double value);
u32 fused_multiply_add(Input type, u32 x, u32 y, u32 z);

}  // namespace host_gpu
#pragma GCC visibility pop
