#include "comm/heap/allocation_table.h"

#include <utility>

namespace tilewire::comm {

std::shared_ptr<const Allocation> AllocationTable::add(
    std::shared_ptr<const Allocation> allocation) {
  const Allocation* added = by_address_[allocation->data] = allocation.get();
  entries_[added->id] = {allocation};
  return {added, [held = std::move(allocation), drops = new_drops_](const Allocation*) mutable {
            // The table's hold must be the last, so that all members free a part at the same call.
            const std::int64_t id = std::exchange(held, nullptr)->id;
            const std::lock_guard lock(drops->mutex);
            drops->ids.push_back(id);
          }};
}

const Allocation* AllocationTable::find(Extent extent) const {
  const auto after = by_address_.upper_bound(extent.start);
  if (after == by_address_.begin()) return nullptr;
  const Allocation* before = std::prev(after)->second;
  return extent.start + extent.bytes <= before->data + before->bytes ? before : nullptr;
}

bool AllocationTable::overlaps(Extent extent) const {
  const auto after = by_address_.lower_bound(extent.start + extent.bytes);
  if (after == by_address_.begin()) return false;
  const Allocation* before = std::prev(after)->second;
  return before->data + before->bytes > extent.start;
}

std::vector<std::int64_t> AllocationTable::drops_to_report(const Members& team) {
  std::unique_lock lock(new_drops_->mutex);
  const std::vector<std::int64_t> dropped = std::exchange(new_drops_->ids, {});
  lock.unlock();
  for (const std::int64_t id : dropped) {
    const Entry& entry = entries_.at(id);
    if (!entry.is_kept) unreported_[entry.allocation->members].push_back(id);
  }
  std::vector<std::int64_t> ids;
  for (const auto& [members, theirs] : unreported_) {
    if (team.contain(members)) ids.insert(ids.end(), theirs.begin(), theirs.end());
  }
  return ids;
}

void AllocationTable::note_reports(const Members& team, std::span<const std::int64_t> ids) {
  std::erase_if(unreported_, [&](const auto& entry) { return team.contain(entry.first); });
  for (const std::int64_t id : ids) {
    const auto found = entries_.find(id);
    if (found == entries_.end()) continue;  // this PE is no member
    Entry& entry = found->second;
    if (++entry.droppers < entry.allocation->members.size) continue;
    by_address_.erase(entry.allocation->data);
    entries_.erase(found);
  }
}

}  // namespace tilewire::comm
