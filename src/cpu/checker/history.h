#pragma once

#include <map>
#include <set>
#include <unordered_map>

#include "cpu/checker/adaptive_mutex.h"
#include "cpu/checker/ordering.h"
#include "cpu/checker/shadow.h"
#include "cpu/checker/signal_budget.h"

namespace tilewire::cpu::check {

/// One stretch of memory: a copy of a symmetric array, or some private arguments of a launch.
struct Watched {
  Run memory;
  std::weak_ptr<std::byte> owner;
  /// Null if no two accesses to it can conflict.
  std::unique_ptr<Shadow::Region> region;
  /// Whether any block may acquire what is released to it.
  bool has_listeners = true;
  /// It is symmetric, and nothing has touched it since all PEs last met.
  bool is_settled = false;
  std::unordered_map<const std::byte*, Ref<Flag>> flags;
};

using WatchedMemory = std::map<const std::byte*, Watched>;

/// Null if nothing in `memory` holds `address`.
Watched* find_in(WatchedMemory& memory, const std::byte* address);

/// A barrier of blocks or of PEs.
struct Barrier : Counted {
  Ref<Knowledge> known;  // by those who have arrived, together
  std::vector<int> arrived;
};

/// All that the checker knows of a world. Whoever uses it, or a `Ref` that came from it, holds
/// `mutex`.
class History {
 public:
  explicit History(int n_pes);

  /// What a PE's host has come to.
  struct Host {
    std::int64_t next_launch = 0;
    Ref<Knowledge> known;
    Ref<Barrier> barrier;
  };

  /// Symmetric memory, for as long as it has an owner. If it is `blank`, nothing has written it.
  void watch(const std::shared_ptr<std::byte>& memory, std::size_t bytes, bool blank);
  /// Null if `address` is not in symmetric memory.
  Watched* find_symmetric(const std::byte* address);

  Ref<Launch> begin_launch(int pe);
  /// `known` is what its blocks have learnt.
  void end_launch(int pe, const Ref<Knowledge>& known);
  Ref<Access> make_access(AccessKind kind, Point point, Ref<const Launch> launch);

  /// Checks an access to the copy of `owner`, and records it. Adding `to_own_copy` to an address
  /// gives that in the copy of the PE that makes the access. Returns what it reads that nothing has
  /// written.
  Elements touch(Watched& watched, std::span<const Run> runs, const Ref<Access>& access, int owner,
                 std::ptrdiff_t to_own_copy);

  /// Calls match in order for each team and block. The host is block -1.
  Ref<Barrier> arrive(const Point& point, const ir::Team& team, std::int64_t block);

  void review();
  /// Keeps the record of how things came to be ordered within its bounds.
  void tidy();
  /// Every PE has met on the host, and `known` is what all will know.
  void settle(const Ref<Knowledge>& known);

  AdaptiveMutex mutex;
  Shadow shadow;
  Ordering ordering;
  SignalBudget signal_budget;
  std::vector<Host> hosts;

 private:
  class AccessCheck;

  void recheck_conflicts();
  void forget_freed_memory(std::size_t work);
  WatchedMemory::iterator forget_if_freed(WatchedMemory::iterator entry);

  /// It may still hold memory that has been freed, but none that overlaps a later allocation.
  WatchedMemory symmetric_;
  std::set<const std::byte*> unsettled_;  // keys of `symmetric_`
  std::size_t work_since_sweep_ = 0;
  std::uint32_t launches_ = 0;
  std::uint64_t accesses_ = 0;
  Ref<Knowledge> settled_ = Ref<Knowledge>::make();
  std::map<std::pair<std::int32_t, std::int64_t>, std::vector<Ref<Barrier>>> open_barriers_;
};

/// What blank memory is filled with: a NaN as float32, float16 and bfloat16.
inline constexpr std::uint32_t kBlankWord = 0x7fb57fb5;
inline std::byte blank_byte(std::size_t offset) {
  return static_cast<std::byte>(kBlankWord >> 8 * (offset % sizeof(kBlankWord)));
}

}  // namespace tilewire::cpu::check
