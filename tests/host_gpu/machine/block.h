#pragma once

#include <array>
#include <map>
#include <optional>
#include <random>
#include <vector>

#include "machine/fault.h"
#include "machine/fiber.h"
#include "machine/kernel.h"
#include "machine/shared_memory.h"
#include "machine/tensor_map.h"

/// A thread block while it runs. Each thread is a fiber, which runs until it has to wait or polls.
namespace host_gpu {

inline constexpr u32 kLanes = 32;

class Block;
struct Warp;

/// What the blocks of one launch share.
struct Grid {
  const Kernel* kernel = nullptr;
  std::array<u32, 3> size{};
  u32 threads = 0;
  u32 shared_bytes = 0;
  u32 cluster_blocks = 1;
  std::vector<void*> parameters;
  bool previous_grid_done = true;
  std::minstd_rand random;
};

/// A TMA store. Its bytes are taken at the start, and reach the array only when they must.
struct BulkStore {
  u32 group = 0;
  bool holds_source = true;
  bool adds = false;
  std::vector<BoxChunk> chunks;
  std::vector<u8> bytes;
  const TensorMap* map = nullptr;
};

/// A cp.async into `address`, or an arrival on that mbarrier once the earlier ones have landed.
struct CopyStep {
  u32 address;
  bool is_arrival;
};

struct Thread {
  Block* block = nullptr;
  Warp* warp = nullptr;
  u32 index = 0;
  Fiber fiber;
  std::vector<CopyStep> copies;
  std::vector<BulkStore> stores;
  u32 store_groups = 0;
  // While it waits, for the report of a deadlock.
  const char* awaited = "";
  u32 awaited_number = 0;

  [[nodiscard]] u32 lane() const { return index % kLanes; }
  /// Waits until another thread, or a copy that lands, calls `wake`.
  void sleep(const char* what, u32 number);
  void wake();
};

/// The WGMMAs of one warp that no wait has covered yet.
struct Products {
  struct Product {
    u32 group;
    std::vector<u32> chunks;  // the shared memory that it reads
  };
  /// The true values of registers that hold tickets instead. See tensor_cores.cpp.
  struct Accumulator {
    u32 group = 0;  // of the last WGMMA into it
    bool in_flight = false;
    u32 registers = 0;
    std::array<u32*, kLanes> homes{};
    std::vector<u32> values;  // lane by lane
  };

  std::vector<Product> in_flight;
  std::vector<Accumulator> accumulators;
  u32 accumulators_made = 0;
  u32 groups = 0;
  bool fenced = false;
  u64 history = 0;  // a hash of every WGMMA so far, on which a warpgroup must agree
};

struct Warp {
  u32 index = 0;
  // A bit for each lane.
  u32 alive = 0;
  u32 ready = 0;
  u32 gathered = 0;  // waiting in `instruction`, with `operands`
  const char* instruction = nullptr;
  std::array<void*, kLanes> operands{};
  u32 instructions_done = 0;

  u32 priority = 0;
  u32 registers = 0;
  bool barrier_result = false;
  Products products;
};

struct NamedBarrier {
  u32 threads = 0;
  bool any = false;
  Clock clock;
  u32 arrived_warps = 0;          // a bit for each
  std::vector<Thread*> sleepers;  // one for each of those that waits
};

struct Mbarrier {
  u32 arrivals = 0;
  u32 pending_arrivals = 0;
  i64 pending_bytes = 0;
  u32 phase = 0;
  Clock arrived;
  Clock completed;  // `arrived`, as it was when the last phase ended
  std::vector<Thread*> sleepers;
  std::vector<Thread*> copiers;  // whose cp.asyncs owe it an arrival
};

struct BulkLoad {
  u32 warp = 0;
  u32 barrier = 0;
  bool has_read = false;
  std::vector<BoxChunk> chunks;
  const TensorMap* map = nullptr;
  std::vector<u8> own_bytes;  // what `chunks` point to, if the peer stores them
};

class Block {
 public:
  Block(Grid& grid, u64 linear_index);

  /// Runs warps for a while, in a random order. Throws a `Fault`, after which it cannot go on.
  void advance();
  [[nodiscard]] bool finished() const { return threads_alive_ == 0; }

  void pair_with(Block& other) {
    peer = &other;
    other.peer = this;
  }

  Grid& grid;
  Block* peer = nullptr;  // the other of a cluster, until either ends
  std::vector<Thread*> at_cluster_barrier;
  std::array<u32, 3> index;
  SharedMemory shared;
  std::vector<Warp> warps;
  std::vector<Thread> threads;
  std::array<NamedBarrier, 16> barriers;
  std::map<u32, Mbarrier> mbarriers;
  std::vector<BulkLoad> loads;
  u32 spare_registers = 0;  // for one warp's lane; see `set_registers`
  std::vector<Thread*> register_sleepers;
  bool polled = false;
  bool let_next_grid_start = false;

 private:
  static void thread_body();
  Warp* choose_warp();
  bool can_go_on();
  void run_lanes(Warp& warp);
  void run_steps();
  void retire();
  [[nodiscard]] std::string describe_deadlock() const;

  u32 threads_alive_;
  std::optional<Fault> fault_;
};

/// The thread whose fiber is running; null in the scheduler.
extern Thread* running;

/// Grows whenever the device does something that a polling loop alone would not.
extern u64 work_done;

/// The other block of the running thread's cluster. Faults if there is none, or it has ended.
Block& cluster_peer_block();

/// Lands one asynchronous copy for which a thread is waiting. False if there is none.
bool land_awaited_copy(Block& block);
/// Whether a TMA operation of the block may still read `map`.
bool is_in_use(const Block& block, const TensorMap* map);
/// Lands what may outlive a block's threads, and faults on what may not.
void finish_copies(Block& block);
void finish_products(Block& block);

/// An instruction of a whole warp. Each lane brings its operands, and the last one to come calls
/// `execute` with those of all. `name` must be the same pointer in every lane.
template <class Operands, class Execute>
void converge(const char* name, Operands& mine, Execute execute) {
  Thread& self = *running;
  Warp& warp = *self.warp;
  if (warp.gathered != 0 && warp.instruction != name) {
    fault(text("reached %s while other lanes of its warp wait in %s", name, warp.instruction));
  }
  warp.instruction = name;
  warp.operands[self.lane()] = const_cast<void*>(static_cast<const void*>(&mine));
  warp.gathered |= 1U << self.lane();
  const u32 done_before = warp.instructions_done;
  while (warp.gathered != warp.alive) {
    self.sleep(name, 0);
    if (warp.instructions_done != done_before) return;
  }
  execute([&](u32 lane) -> Operands& {
    if ((warp.alive >> lane & 1) == 0) fault(text("%s needs lane %u, which has ended", name, lane));
    return *static_cast<Operands*>(warp.operands[lane]);
  });
  ++warp.instructions_done;
  warp.ready |= warp.gathered & ~(1U << self.lane());
  warp.gathered = 0;
}

template <class Execute>
void converge(const char* name, Execute execute) {
  int nothing = 0;
  converge(name, nothing, [&](auto) { execute(); });
}

}  // namespace host_gpu
