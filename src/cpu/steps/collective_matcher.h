#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "cpu/block.h"

namespace tilewire::cpu {

/// One collective call in a kernel's code.
struct Collective {
  enum class Kind : std::uint8_t {
    barrier,
    all_reduce,
    broadcast,
    all_gather,
    reduce_scatter,
    all_to_all
  };

  Kind kind;
  /// All that the members must agree on but the root and the grid, as in "all_gather(int32[4])".
  std::string signature;
  std::string site;  // such as " at k.py:7"
  /// Of a tile without the axis of PEs.
  std::int64_t row_elements = 0;
  std::size_t row_bytes = 0;
  std::size_t result_bytes = 0;
  Loop combine = nullptr;
};

/// A block's call. The tile and the result lie in its frame.
struct Call {
  const Collective* collective;
  ir::Team team;
  std::int32_t root = -1;
  const std::byte* tile = nullptr;
  std::byte* result = nullptr;
};

/// The matching calls of the blocks with one id on all the members of a team.
class PendingCollective {
 public:
  /// Whether the results are written, or else the members have been found to disagree.
  [[nodiscard]] bool is_over() const { return over_; }
  /// For one that is over.
  void throw_if_mismatched() const;
  /// Such as "PEs 1, 2 to reach barrier()".
  [[nodiscard]] std::string describe() const;
  /// For a block that will not wait for the end, and takes its frame with it.
  void abandon();

 private:
  friend class CollectiveMatcher;

  template <class Text>
  struct CallInfo {
    Text signature;
    Text site;
    ir::Grid grid;
    std::int32_t root;
    std::int32_t pe;
  };

  struct Contribution {
    bool has_arrived = false;
    const std::byte* tile = nullptr;
    std::byte* result = nullptr;  // null for a member in another process
    std::string message;          // from such a member, which holds its tile
  };

  void compare(const CallInfo<std::string_view>& info);
  void complete();
  void write_result(int rank) const;

  std::mutex* mutex_ = nullptr;  // guards all but `over_`
  ir::Team team_;
  CallInfo<std::string> first_;
  const Collective* collective_ = nullptr;  // of a member that waits in this process
  std::vector<Contribution> contributions_;
  int absent_ = 0;
  bool abandoned_ = false;
  std::string mismatch_;
  std::atomic<bool> over_ = false;
};

/// Where the tile collectives of a process happen. Calls match in order for each team and block.
///
/// A parked frame stays where it is, so members in one process send nothing: the last to arrive
/// reads the others' tiles and writes their results. A member in another process sends its part,
/// which is matched in the same way, and every process then works out its own result.
class CollectiveMatcher {
 public:
  /// Matches the call, and tells the members in other processes. Never waits for a member.
  std::shared_ptr<PendingCollective> post(const Block& block, const Call& call);

  /// Matches what `post` has sent from another process.
  void receive(std::string message);

 private:
  struct Key {
    std::int64_t block;
    std::int32_t team;
    bool operator==(const Key&) const = default;
  };
  struct Hash {
    std::size_t operator()(const Key& key) const { return key.block * 31 + key.team; }
  };
  /// Split by block, so that blocks seldom wait for each other's arithmetic.
  struct Shard {
    std::mutex mutex;
    /// Oldest first.
    std::unordered_map<Key, std::vector<std::shared_ptr<PendingCollective>>, Hash> open;
  };

  std::shared_ptr<PendingCollective> match(
      std::int64_t block, const ir::Team& team,
      const PendingCollective::CallInfo<std::string_view>& info,
      PendingCollective::Contribution&& contribution, const Collective* collective);

  std::array<Shard, 16> shards_;
};

}  // namespace tilewire::cpu
