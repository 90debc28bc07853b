#include "cpu/monitors/late_puts.h"

#include <algorithm>
#include <map>
#include <unordered_map>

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
    std::map<int, Route>& routes = routes_[&probe.block];
    const bool completes =
        site.releases() || site.code == OpCode::arrive || site.code == OpCode::quiet;
    for (auto& [pe, route] : routes) {
      if (site.code == OpCode::yield) abandon(route);
      if (site.code == OpCode::fence) route.is_fenced = true;
      if (completes) land(route);
    }
    if (site.code == OpCode::yield && held_bytes_ > kMostHeldBytes) land(orphans_);
    if (!site.is_access() || probe.array().pe == probe.block.launch->pe) return probe.proceed();

    Route& route = routes[probe.array().pe];
    footprint_.find(probe);
    const auto overlaps = [&](const Run& run) { return route.overlaps(run); };
    if ((route.is_fenced && site.writes()) || std::ranges::any_of(footprint_.runs(), overlaps)) {
      land(route);
    }
    return site.writes() && !site.is_atomic() ? hold(probe, route) : probe.proceed();
  }

  void finish() override { land(orphans_); }

 private:
  using Bytes = std::vector<std::byte>;
  using Pieces = std::vector<std::pair<std::byte*, Bytes>>;

  /// What one block has under way to one PE.
  struct Route {
    std::map<std::byte*, Bytes> held;
    /// It must land before the block's next write to that PE.
    bool is_fenced = false;

    [[nodiscard]] bool overlaps(const Run& run) const {
      const auto after = held.lower_bound(run.end());
      return after != held.begin() &&
             std::prev(after)->first + std::prev(after)->second.size() > run.start;
    }
  };

  void abandon(Route& route) {
    for (auto& [start, bytes] : route.held) orphans_.emplace_back(start, std::move(bytes));
    route = {};
  }

  /// Lets the step write, and then swaps what it wrote for what was there.
  Outcome hold(const Probe& probe, Route& route) {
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
      route.held.emplace(start, std::move(bytes));
    }
    return outcome;
  }

  void land(Route& route) {
    // A block's own pieces never overlap, and no other block runs until all have landed.
    for (const auto& [start, bytes] : route.held) write(start, bytes);
    route = {};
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
  std::unordered_map<const Block*, std::map<int, Route>> routes_;  // by PE
  Pieces orphans_;                                                 // of blocks that have ended
  std::size_t held_bytes_ = 0;
  Footprint footprint_;
};

}  // namespace

std::unique_ptr<Monitor> make_late_puts(std::mt19937_64& random) {
  return std::make_unique<LatePuts>(random);
}

}  // namespace tilewire::cpu
