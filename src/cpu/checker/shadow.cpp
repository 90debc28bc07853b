#include "cpu/checker/shadow.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <memory_resource>
#include <unordered_map>

namespace tilewire::cpu::check {
namespace {

constexpr int kPageShift = 12;
constexpr std::size_t kPageBytes = std::size_t{1} << kPageShift;
constexpr std::uint32_t kShortList = 16;
/// An access is worth postponing if it has this many runs, no longer than this on average.
constexpr std::size_t kManyRuns = 8;
constexpr std::size_t kShortRunBytes = 16;
/// The notes of a region may take this much, or as much as a few copies of it.
constexpr std::size_t kLeastPostponedBytes = std::size_t{16} << 20;
/// A note may be all that keeps the records of its access and its launch.
constexpr std::size_t kBytesKeptByNote = 1024;

/// For an access that has been checked already.
class NullListener final : public Shadow::Listener {
  void meets(Access& /*older*/, Run /*piece*/) override {}
  void reads_unwritten(Run /*piece*/) override {}
};

bool conflicts(AccessKind a, AccessKind b) {
  if (a == AccessKind::write || b == AccessKind::write) return true;
  return a != b && a != AccessKind::atomic_read && b != AccessKind::atomic_read;
}

/// Calls `visit(first, last, record)` for each stretch of equal cells, which it may overwrite.
template <class Visit>
void for_each_stretch(const std::uint32_t* cells, std::size_t first, std::size_t end, Visit visit) {
  while (first < end) {
    const std::uint32_t record = cells[first];
    std::size_t last = first + 1;
    while (last < end && cells[last] == record) ++last;
    visit(first, last, record);
    first = last;
  }
}

}  // namespace

/// Without recursion, since a list may have an entry for every block of a grid.
Shadow::Link::~Link() {
  while (next && next->references == 1) next = std::move(next->next);
}

bool Shadow::Record::holds(const Access& access) const {
  if (access.kind == AccessKind::write) return write.get() == &access;
  const Link* link = lists[static_cast<int>(access.kind)].get();
  while (link != nullptr && link->access.get() != &access) link = link->next.get();
  return link != nullptr;
}

void Shadow::check(const Record& record, const Access& access, Run piece, Listener& listener) {
  if (record.write) listener.meets(*record.write, piece);
  const Launch& launch = *access.launch;
  for (const Ref<const Link>& list : record.lists) {
    if (!list || !conflicts(list->access->kind, access.kind)) continue;
    // Every block of a launch would otherwise go through the same old accesses.
    const Link* old_tail = nullptr;
    for (const Link* link = list.get(); link != nullptr && link->precedes != launch.serial;
         link = link->next.get()) {
      listener.meets(*link->access, piece);
      if (!launch.at_start->clock.knows(link->access->point.timestamp)) {
        old_tail = nullptr;
      } else if (old_tail == nullptr) {
        old_tail = link;
      }
    }
    if (old_tail != nullptr) old_tail->precedes = launch.serial;
  }
}

/// An access that happens before another of its kind can go: whatever races with it races with the
/// other too, or comes after both.
Ref<const Shadow::Link> Shadow::extended(Ref<const Link> list, const Ref<Access>& access) {
  while (list && access->point.knows(list->access->point.timestamp)) list = list->next;
  if (list && list->length >= list->limit) list = weeded(*list, *access);
  const std::uint32_t length = list ? list->length + 1 : 1;
  const std::uint32_t limit = list ? list->limit : kShortList;
  return Ref<const Link>::make(length, limit, 0U, access, std::move(list));
}

Ref<const Shadow::Link> Shadow::weeded(const Link& list, const Access& newest) {
  std::vector<const Link*> kept;
  std::map<int, std::int64_t> latest_launches;
  std::pmr::monotonic_buffer_resource arena;
  // The launch and the tick of what is kept, by block and PE.
  std::pmr::unordered_map<std::int64_t, std::pair<std::int64_t, std::uint32_t>> blocks(&arena);
  for (const Link* link = &list; link != nullptr; link = link->next.get()) {
    const Timestamp& timestamp = link->access->point.timestamp;
    const std::int64_t latest =
        latest_launches.try_emplace(timestamp.pe, timestamp.launch).first->second;
    if (timestamp.launch < latest || newest.point.knows(timestamp)) continue;
    auto& of_block = blocks[in_lane(timestamp, timestamp.pe).block];
    if (std::pair(timestamp.launch, timestamp.tick) <= of_block) continue;
    of_block = {timestamp.launch, timestamp.tick};
    kept.push_back(link);
  }
  const auto limit = std::max<std::uint32_t>(kShortList, 4 * kept.size());
  if (kept.size() == list.length) {
    return Ref<const Link>::make(list.length, limit, 0U, list.access, list.next);
  }
  Ref<const Link> result;
  for (std::uint32_t length = 1; length <= kept.size(); ++length) {
    result = Ref<const Link>::make(length, limit, 0U, kept[kept.size() - length]->access, result);
  }
  return result;
}

std::uint32_t Shadow::successor_of(std::uint32_t number, const Ref<Access>& access, Run piece,
                                   Listener& listener) {
  const Record& record = records_[number];
  if (record.made_by == access->serial) return number;
  const bool overwrites = access->kind == AccessKind::write;
  if (record.met_by == access->serial) {
    const Record& known = records_[record.successor];
    if (known.made_by == access->serial && (overwrites || known.predecessor == number)) {
      return record.successor;
    }
  }
  if (overwrites && record.write && record.write->site != nullptr &&
      record.write->point.timestamp.pe == access->point.timestamp.pe) {
    access->refills = true;
  }
  check(record, *access, piece, listener);

  std::uint32_t successor = last_written_;
  if (!overwrites) {
    Record next{.write = record.write,
                .lists = record.lists,
                .predecessor = number,
                .made_by = access->serial};
    Ref<const Link>& list = next.lists[static_cast<int>(access->kind)];
    list = extended(std::move(list), access);
    successor = add(std::move(next));
  } else {
    if (records_[successor].made_by != access->serial) {
      successor = last_written_ = add({.write = access, .made_by = access->serial});
    }
  }
  records_[number].met_by = access->serial;
  return records_[number].successor = successor;
}

std::uint32_t Shadow::add(Record record) {
  if (free_.empty()) {
    records_.push_back(std::move(record));
    return records_.size() - 1;
  }
  const std::uint32_t number = free_.back();
  free_.pop_back();
  records_[number] = std::move(record);
  return number;
}

void Shadow::release(std::uint32_t number, std::size_t bytes) {
  if (number == 0) return;
  records_[number].bytes -= bytes;
  if (records_[number].bytes > 0) return;
  records_[number] = {};
  free_.push_back(number);
}

void Shadow::Region::Page::split(int finer_shift) {
  const std::size_t count = kPageBytes >> finer_shift;
  auto finer = std::make_unique_for_overwrite<std::uint32_t[]>(count);
  const std::size_t ratio = std::size_t{1} << (shift - finer_shift);
  for (std::size_t i = 0; i < count; i += ratio) {
    std::fill_n(&finer[i], ratio, at(i << finer_shift));
  }
  cells = std::move(finer);
  shift = finer_shift;
}

Shadow::Region::Region(Shadow& shadow, Run memory, bool blank)
    : memory(memory), shadow_(shadow), blank_(blank), pages_(memory.bytes / kPageBytes + 1) {
  for (Page& page : pages_) page.shift = kPageShift;
}

Shadow::Region::~Region() {
  for (Page& page : pages_) {
    for_each_stretch(page.data(), 0, kPageBytes >> page.shift,
                     [&](std::size_t first, std::size_t last, std::uint32_t record) {
                       shadow_.release(record, (last - first) << page.shift);
                     });
  }
}

void Shadow::Region::touch(std::span<const Run> runs, const Ref<Access>& access,
                           Listener& listener) {
  if (postponed_bytes_ > 0) {
    const bool is_full = postponed_bytes_ > std::max(kLeastPostponedBytes, 3 * memory.bytes);
    for (const AccessKind kind :
         {AccessKind::read, AccessKind::atomic_read, AccessKind::atomic_write}) {
      if (is_full || conflicts(kind, access->kind)) enter_postponed(kind);
    }
  }
  if (!postpone(runs, access, listener)) enter(runs, access, listener);
}

void Shadow::Region::forget_postponed() {
  postponed_ = {};
  postponed_bytes_ = 0;
}

bool Shadow::Region::postpone(std::span<const Run> runs, const Ref<Access>& access,
                              Listener& listener) {
  if (access->kind == AccessKind::write || runs.size() < kManyRuns ||
      memory.bytes > std::numeric_limits<std::uint32_t>::max()) {
    return false;
  }
  std::size_t total = 0;
  std::size_t bits = kPageBytes;
  for (const Run& run : runs) {
    if (run.start < memory.start || run.end() > memory.end()) return false;
    total += run.bytes;
    bits |= run.bytes | static_cast<std::size_t>(run.start - memory.start);
  }
  if (total > kShortRunBytes * runs.size()) return false;

  // Aligned, so a piece lies in one page.
  const std::size_t width = std::size_t{1} << std::countr_zero(bits);
  std::vector<std::uint32_t> offsets(total / width);
  std::uint32_t* next = offsets.data();
  for (const Run& run : runs) {
    for (std::byte* at = run.start; at < run.end(); at += width) *next++ = at - memory.start;
  }
  std::uint32_t harmless = blank_ ? std::numeric_limits<std::uint32_t>::max() : 0;
  for (const std::size_t offset : offsets) {
    const Page& page = pages_[offset >> kPageShift];
    const std::size_t step = std::min(width, std::size_t{1} << page.shift);
    for (std::size_t at = offset; at < offset + width; at += step) {
      const std::uint32_t number = page.at(at & (kPageBytes - 1));
      if (number == harmless) continue;
      check_piece({memory.start + at, step}, number, *access, listener);
      if (!blank_ || shadow_.records_[number].write) harmless = number;
    }
  }
  postponed_bytes_ += kBytesKeptByNote + std::span(offsets).size_bytes();
  postponed_[static_cast<int>(access->kind)].push_back({access, width, std::move(offsets)});
  return true;
}

void Shadow::Region::check_piece(Run piece, std::uint32_t number, const Access& access,
                                 Listener& listener) {
  Record& record = shadow_.records_[number];
  if (blank_ && !record.write) listener.reads_unwritten(piece);
  if (std::exchange(record.checked_by, access.serial) != access.serial) {
    check(record, access, piece, listener);
  }
}

void Shadow::Region::enter_postponed(AccessKind kind) {
  NullListener deaf;
  for (const Postponed& note : std::exchange(postponed_[static_cast<int>(kind)], {})) {
    postponed_bytes_ -= kBytesKeptByNote + std::span(note.offsets).size_bytes();
    for (const std::uint32_t offset : note.offsets) {
      enter(Run{memory.start + offset, note.width}, note.access, deaf);
    }
  }
}

/// The runs of a scatter are single cells, and most have the history that the one before had.
void Shadow::Region::enter(std::span<const Run> runs, const Ref<Access>& access,
                           Listener& listener) {
  if (access->kind != AccessKind::write || runs.size() < kManyRuns) {
    for (const Run& run : runs) enter(run, access, listener);
    return;
  }
  constexpr std::size_t kLookAhead = 16;
  const auto cell_of = [this](const Run& run) -> std::uint32_t* {
    const std::size_t offset = run.start - memory.start;
    if (offset >= memory.bytes) return nullptr;
    Page& page = pages_[offset >> kPageShift];
    const bool is_cell =
        run.bytes == std::size_t{1} << page.shift && (offset & (run.bytes - 1)) == 0;
    return is_cell ? page.data() + ((offset & (kPageBytes - 1)) >> page.shift) : nullptr;
  };
  std::uint32_t old = 0;
  std::uint32_t successor = 0;  // of `old`; zero if that is not known
  std::size_t moved = 0;        // bytes, from the one to the other
  const auto account = [&] {
    if (moved == 0) return;
    shadow_.records_[successor].bytes += moved;
    shadow_.release(old, std::exchange(moved, 0));
  };
  for (std::size_t i = 0; i < runs.size(); ++i) {
    if (i + kLookAhead < runs.size()) __builtin_prefetch(cell_of(runs[i + kLookAhead]));
    std::uint32_t* const cell = cell_of(runs[i]);
    if (cell != nullptr && successor != 0 && *cell == old) {
      *cell = successor;
      moved += runs[i].bytes;
      continue;
    }
    account();
    old = cell != nullptr ? *cell : 0;
    enter(runs[i], access, listener);
    successor = cell != nullptr && *cell != old ? *cell : 0;
  }
  account();
}

void Shadow::Region::enter(Run run, const Ref<Access>& access, Listener& listener) {
  const auto clip = [this](const std::byte* address) -> std::size_t {
    return std::clamp<std::ptrdiff_t>(address - memory.start, 0, memory.bytes);
  };
  for (std::size_t at = clip(run.start), end = clip(run.end()); at < end;) {
    const std::size_t page_start = at & ~(kPageBytes - 1);
    const std::size_t stop = std::min(end, page_start + kPageBytes);
    touch_page(at >> kPageShift, at - page_start, stop - page_start, access, listener);
    at = stop;
  }
}

void Shadow::Region::touch_page(std::size_t number, std::size_t begin, std::size_t end,
                                const Ref<Access>& access, Listener& listener) {
  Page& page = pages_[number];
  if (const int shift = std::countr_zero(begin | end); shift < page.shift) page.split(shift);
  std::uint32_t* const cells = page.data();
  const bool needs_value = access->kind != AccessKind::write && blank_;
  for_each_stretch(cells, begin >> page.shift, end >> page.shift,
                   [&](std::size_t first, std::size_t last, std::uint32_t old) {
                     const Run piece{memory.start + (number << kPageShift) + (first << page.shift),
                                     (last - first) << page.shift};
                     if (needs_value && !shadow_.records_[old].write)
                       listener.reads_unwritten(piece);
                     const std::uint32_t successor =
                         shadow_.successor_of(old, access, piece, listener);
                     if (successor == old) return;
                     shadow_.records_[successor].bytes += piece.bytes;
                     shadow_.release(old, piece.bytes);
                     std::fill(cells + first, cells + last, successor);
                   });
}

std::uint32_t Shadow::Region::record_at(const std::byte* address) const {
  if (address < memory.start || address >= memory.end()) return 0;
  const std::size_t offset = address - memory.start;
  return pages_[offset >> kPageShift].at(offset & (kPageBytes - 1));
}

std::vector<Run> Shadow::Region::find(Run run, const Access& access) const {
  std::vector<Run> found;
  std::uint32_t last = 0;
  bool holds = false;
  for (std::byte* at = run.start; at < run.end(); ++at) {
    const std::uint32_t record = record_at(at);
    if (record != last) holds = shadow_.records_[last = record].holds(access);
    if (!holds) continue;
    if (found.empty() || found.back().end() != at) found.push_back({at, 0});
    ++found.back().bytes;
  }
  return found;
}

const Access* Shadow::Region::last_write(const std::byte* address) const {
  return shadow_.records_[record_at(address)].write.get();
}

}  // namespace tilewire::cpu::check
