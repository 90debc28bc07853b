#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <unordered_map>
#include <vector>

#include "comm/heap/allocation.h"
#include "support/extent.h"

namespace tilewire::comm {

/// One PE's allocations. Each stays until all its members have dropped it and told each other so.
/// No call takes time for an allocation that it does not concern. For one thread at a time.
class AllocationTable {
 public:
  /// Gives the program's hold on the allocation, which any thread may drop.
  std::shared_ptr<const Allocation> add(std::shared_ptr<const Allocation> allocation);

  /// It will never count as dropped.
  void keep(const Allocation& allocation) { entries_.at(allocation.id).is_kept = true; }

  /// The one that holds all of `extent`; null if there is none.
  [[nodiscard]] const Allocation* find(Extent extent) const;
  /// Whether any holds a part of it.
  [[nodiscard]] bool overlaps(Extent extent) const;

  /// The ids that this PE has dropped and not yet reported, of allocations within `team`.
  std::vector<std::int64_t> drops_to_report(const Members& team);
  /// Takes what all members of `team` have reported in one collective, this PE too.
  void note_reports(const Members& team, std::span<const std::int64_t> ids);

 private:
  struct Entry {
    std::shared_ptr<const Allocation> allocation;
    int droppers = 0;
    bool is_kept = false;
  };

  struct Drops {
    std::mutex mutex;
    std::vector<std::int64_t> ids;
  };

  std::unordered_map<std::int64_t, Entry> entries_;  // by id
  std::map<const std::byte*, const Allocation*> by_address_;
  std::shared_ptr<Drops> new_drops_ = std::make_shared<Drops>();
  std::map<Members, std::vector<std::int64_t>> unreported_;
};

}  // namespace tilewire::comm
