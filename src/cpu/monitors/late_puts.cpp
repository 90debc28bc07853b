#include "cpu/monitors/late_puts.h"

#include <algorithm>
#include <map>

#include "cpu/footprint.h"

namespace tilewire::cpu {
namespace {

using ir::OpCode;

/// Beyond this, the puts of the blocks that have ended land.
constexpr std::size_t kMostHeldBytes = std::size_t{64} << 20;

class LatePuts final : public Monitor {
 public:
  explicit LatePuts(std::mt19937_64& random) : random_(random) {}

  Outcome visit(const Probe& probe) override {
    const Site& site = probe.site;
    Held& held = held_[&probe.block];
    if (site.code == OpCode::yield) {
      for (auto& [start, bytes] : held) orphans_.emplace_back(start, std::move(bytes));
      held.clear();
      if (held_bytes_ > kMostHeldBytes) land(orphans_);
    }
    const bool orders = site.releases() || site.code == OpCode::arrive ||
                        site.code == OpCode::fence || site.code == OpCode::quiet;
    if (orders) land(held);
    if (!site.is_access() || probe.array().pe == probe.block.launch->pe) return probe.proceed();

    footprint_.find(probe);
    const auto overlaps = [&](const Run& run) {
      const auto after = held.lower_bound(run.end());
      return after != held.begin() &&
             std::prev(after)->first + std::prev(after)->second.size() > run.start;
    };
    if (std::ranges::any_of(footprint_.runs(), overlaps)) land(held);
    return site.writes() && !site.is_atomic() ? hold(probe, held) : probe.proceed();
  }

  void finish() override { land(orphans_); }

 private:
  using Bytes = std::vector<std::byte>;
  using Held = std::map<std::byte*, Bytes>;
  using Pieces = std::vector<std::pair<std::byte*, Bytes>>;

  /// Lets the step write, and then swaps what it wrote for what was there.
  Outcome hold(const Probe& probe, Held& held) {
    std::vector<Run> runs = footprint_.runs();
    std::ranges::sort(runs, {}, &Run::start);
    Pieces pieces;
    for (std::byte* covered = nullptr; const Run& run : runs) {
      std::byte* const start = std::max(run.start, covered);
      if (start < run.end()) pieces.emplace_back(start, Bytes(start, run.end()));
      covered = std::max(covered, run.end());
    }
    const Outcome outcome = probe.proceed();
    for (auto& [start, bytes] : pieces) {
      std::swap_ranges(bytes.begin(), bytes.end(), start);
      held_bytes_ += bytes.size();
      held.emplace(start, std::move(bytes));
    }
    return outcome;
  }

  void land(Held& held) {
    // A block's own pieces never overlap, and no other block runs until all have landed.
    for (const auto& [start, bytes] : held) write(start, bytes);
    held.clear();
  }

  void land(Pieces& pieces) {
    // By hand, since `std::shuffle` may differ between libraries, and a seed must not.
    for (; !pieces.empty(); pieces.pop_back()) {
      std::swap(pieces[random_() % pieces.size()], pieces.back());
      write(pieces.back().first, pieces.back().second);
    }
  }

  void write(std::byte* start, const Bytes& bytes) {
    std::ranges::copy(bytes, start);
    held_bytes_ -= bytes.size();
  }

  std::mt19937_64& random_;
  std::unordered_map<const Block*, Held> held_;
  Pieces orphans_;  // of blocks that have ended
  std::size_t held_bytes_ = 0;
  Footprint footprint_;
};

}  // namespace

std::unique_ptr<Monitor> make_late_puts(std::mt19937_64& random) {
  return std::make_unique<LatePuts>(random);
}

}  // namespace tilewire::cpu
