#include "cpu/checker/reports.h"

#include <algorithm>
#include <numeric>

#include "support/format.h"

namespace tilewire::cpu::check {
namespace {

using ir::OpCode;

/// The coordinates of the element at `address`. Absent if it lies between the array's elements.
std::optional<std::vector<std::int64_t>> coordinates_of(const NamedArray& array,
                                                        const std::byte* address) {
  std::vector<std::size_t> axes(array.shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::sort(axes, std::greater{},
                    [&](std::size_t k) { return std::abs(array.strides[k]); });
  std::vector<std::int64_t> coordinates(axes.size());
  std::int64_t rest = (address - array.low) / array.width;
  for (const std::size_t k : axes) {
    const std::int64_t stride = array.strides[k];
    if (stride == 0) continue;
    const std::int64_t steps = std::min(rest / std::abs(stride), array.shape[k] - 1);
    rest -= steps * std::abs(stride);
    coordinates[k] = stride > 0 ? steps : array.shape[k] - 1 - steps;
  }
  return rest == 0 ? std::optional(coordinates) : std::nullopt;
}

/// Such as "inbox[2, 0:64]" or "5 elements of inbox[0:9]". Empty if `access` has no name for them.
std::string name_elements(const Access& access, const Elements& elements) {
  const auto array = std::ranges::find_if(access.launch->arrays, [&](const NamedArray& one) {
    const std::byte* first = elements.ranges.front().first;
    return one.parameter == access.parameter && first >= one.low && first < one.high;
  });
  if (array == access.launch->arrays.end()) return "";
  std::vector<std::int64_t> low = array->shape;
  std::vector<std::int64_t> high(low.size(), 0);
  std::int64_t count = 0;
  for (const auto& [begin, end] : elements.ranges) {
    for (const std::byte* at = begin; at < end; at += array->width) {
      const auto coordinates = coordinates_of(*array, at);
      if (!coordinates) continue;
      ++count;
      for (std::size_t k = 0; k < low.size(); ++k) {
        low[k] = std::min(low[k], (*coordinates)[k]);
        high[k] = std::max(high[k], (*coordinates)[k] + 1);
      }
    }
  }
  if (count == 0 || low.empty()) return array->name;
  std::vector<std::string> spans;
  std::int64_t box = 1;
  for (std::size_t k = 0; k < low.size(); ++k) {
    box *= high[k] - low[k];
    spans.push_back(high[k] == low[k] + 1 ? format("{}", low[k])
                                          : format("{}:{}", low[k], high[k]));
  }
  return format("{}{}[{}]", count < box ? format("{} elements of ", count) : "", array->name,
                join(spans));
}

/// By the names of `newer`, unless that is the host, which has none.
std::string subject(const Access& older, const Access& newer, const Elements& elements) {
  std::string name = name_elements(newer, elements);
  if (newer.site == nullptr && older.site != nullptr) {
    const auto array =
        std::ranges::find(older.launch->arrays, older.parameter, &NamedArray::parameter);
    name = format("'{}', {}", array->name, name);
  }
  if (name.empty()) name = "an array";
  return newer.launch->in_world ? format("{} of PE {}", name, elements.owner) : name;
}

const Location& line_of(const Access& access) {
  return access.site != nullptr ? access.site->location : access.launch->host_line;
}

const char* verb_of(const Access& access) {
  const Site* site = access.site;
  if (site != nullptr && site->code == OpCode::signal) return "signal";
  if (site != nullptr && site->reads_flag()) return "wait";
  if (site != nullptr && site->is_update()) return "atomic";
  return access.writes() ? "write" : "read";
}

bool is_by_transfer(const Access& access) {
  return access.point.timestamp.block >= access.launch->first_transfer;
}

std::string describe(const Access& access) {
  const Launch& launch = *access.launch;
  const Timestamp& timestamp = access.point.timestamp;
  std::string who = launch.in_world ? format("PE {}, ", timestamp.pe) : "";
  if (access.site == nullptr) {
    who += access.writes() ? "copy_from() on the host" : "numpy() on the host";
  } else if (is_by_transfer(access)) {
    who += format("a transfer of kernel '{}'", launch.code->kernel_name);
  } else {
    const ir::Grid& grid = launch.grid;
    who += format("block ({}, {}, {}) of kernel '{}'", timestamp.block % grid[0],
                  timestamp.block / grid[0] % grid[1], timestamp.block / grid[0] / grid[1],
                  launch.code->kernel_name);
  }
  std::string text = format("\n  {:<6} by {}{}", verb_of(access), who, at_line(line_of(access)));
  for (const Frame* frame = line_of(access).get(); frame != nullptr && frame->caller;
       frame = frame->caller.get()) {
    text += ", called" + at_line(frame->caller);
  }
  return text;
}

bool has_block_scope(const Access& access) {
  return access.site != nullptr &&
         access.site->attributes.get<ir::Scope>(ir::Attr::scope) == ir::Scope::block;
}

bool is_flag_access(const Access& access) {
  return access.site != nullptr &&
         (access.site->code == OpCode::signal || access.site->reads_flag());
}

constexpr const char* kClearingCure =
    "clear a flag only where a barrier parts that from every signal and wait on it, before and "
    "after; or never clear it, and count with ct.comm.epoch";

constexpr const char* kAmbiguityCure =
    "could have been ended by other signals than the one that it needs; wait for the full count, "
    "or give each sender and each round a flag of its own";

/// What the latest synchronisation of `access` says of why it does not come after `other`.
std::string cure_from_attempt(const Access& access, const Access& other) {
  const auto [verdict, site] = access.attempt;
  const std::string line = site != nullptr ? at_line(site->location) : "";
  switch (verdict) {
    case Verdict::stale:
      return format(
          "the wait{} can return on a value that the flag already had; wait for a new value each "
          "time, such as ct.comm.epoch(flags)",
          line);
    case Verdict::ambiguous: return format("the wait{} {}", line, kAmbiguityCure);
    case Verdict::relaxed:
      return format(
          "the flag that is read{} orders nothing, since one end is relaxed; write it with RELEASE "
          "or ct.comm.signal, and read it with ACQUIRE or ct.comm.wait",
          line);
    case Verdict::unchecked:
      return format(
          "another block can pass the same wait before the atomic{}; to take a lock, repeat "
          "ct.atomic_cas until it returns the free value",
          line);
    case Verdict::collective:
      if (other.attempt.verdict == Verdict::acquired) break;
      return format("the collective{} orders no memory; use ct.comm.barrier()", line);
    default: break;
  }
  return "";
}

std::string cure_for_read(const Access& reader, const Access& writer) {
  if (std::string cure = cure_from_attempt(reader, writer); !cure.empty()) return cure;
  if (writer.refills) {
    return "the write refills memory that may still be read; let the reader signal when it is "
           "done and the writer wait for that, or put a barrier between the rounds";
  }
  Timestamp writers_start = writer.point.timestamp;
  writers_start.tick = 1;
  if (reader.attempt.verdict != Verdict::acquired) {
    return reader.launch->in_world
               ? "the reader waits for nothing; signal after the write and wait before the read, "
                 "or put world.barrier() between two launches"
               : "blocks run in any order; use two launches, or a flag that is written with "
                 "RELEASE and read with ACQUIRE";
  }
  const std::string line = at_line(reader.attempt.site->location);
  if (reader.point.knows(writers_start) || writer.point.timestamp.tick > 1) {
    return format("what the reader awaits{} is sent before this write; send it after", line);
  }
  return format(
      "what the reader awaits{} does not come from this writer; wait for the writer's own signal, "
      "or for the full count",
      line);
}

std::string cure_for(const Access& a, const Access& b) {
  if (b.point.knows(in_lane(a.point.timestamp, kProgressLane))) {
    return "fence() orders only a block's writes to one PE, and no reads; use ct.comm.quiet() or "
           "ct.comm.signal";
  }
  if (has_block_scope(a) || has_block_scope(b)) {
    return "MemoryScope.BLOCK covers no other block; use MemoryScope.DEVICE";
  }
  if (is_flag_access(a) || is_flag_access(b)) {
    const Access& plain = is_flag_access(a) ? b : a;
    if (!plain.writes()) return "read a flag with ct.comm.wait or ct.comm.test, or after a barrier";
    return format("a plain write does not signal, so set a flag with ct.comm.signal; and {}",
                  kClearingCure);
  }
  if (a.site == nullptr || b.site == nullptr) {
    return "call world.barrier() between the other PE's launch and the copy";
  }
  if (a.launch == b.launch && (is_by_transfer(a) || is_by_transfer(b))) {
    return "a transfer runs beside the blocks and the other transfers; give it its own elements, "
           "or add to a counter after the one access and wait for that before the other";
  }
  if (a.writes() != b.writes()) return a.writes() ? cure_for_read(b, a) : cure_for_read(a, b);
  if (std::string cure = cure_from_attempt(b, a); !cure.empty()) return cure;
  if (a.point.timestamp.pe == b.point.timestamp.pe && a.launch == b.launch) {
    return "give each block its own elements, or combine their values with an atomic";
  }
  return "give each writer its own elements, or let one wait for the other";
}

Error report(const std::string& finding, const Access& older, const Access& newer,
             const std::string& cure) {
  return {ErrorKind::race,
          format("{}{}{}\nLikely cure: {}.", finding, describe(older), describe(newer), cure),
          line_of(newer.site != nullptr ? newer : older)};
}

}  // namespace

Error race_report(const Access& older, const Access& newer, const Elements& elements, bool late) {
  const Site* wait = newer.attempt.site;
  return report(
      format("race on {}: nothing orders these two accesses", subject(older, newer, elements)),
      older, newer,
      !late ? cure_for(older, newer)
      : wait != nullptr
          ? format("the wait{}, or one before it, {}", at_line(wait->location), kAmbiguityCure)
          : format("a wait between them {}", kAmbiguityCure));
}

Error lost_signal_report(const Access& older, const Access& newer, const Elements& flag) {
  return report(format("race on {}: one of these signals sets the flag, and may wipe out the other",
                       subject(older, newer, flag)),
                older, newer, kClearingCure);
}

Error unwritten_report(const Access& reader, const Elements& elements) {
  return {
      ErrorKind::race,
      format("read of {}, which nothing has written{}\nLikely cure: world.empty leaves an array "
             "undefined; use world.zeros, or read only what has been written.",
             subject(reader, reader, elements), describe(reader)),
      line_of(reader)};
}

}  // namespace tilewire::cpu::check
