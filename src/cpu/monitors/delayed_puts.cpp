#include "cpu/monitors/delayed_puts.h"

#include <algorithm>
#include <map>
#include <optional>

#include "cpu/monitors/footprint.h"
#include "sync/atomics.h"

namespace tilewire::cpu {
namespace {

using ir::OpCode;

/// Beyond this, the puts of the blocks that have ended land.
constexpr std::size_t kMostHeldBytes = std::size_t{64} << 20;

/// Bytes on their way to an address.
struct Piece {
  std::vector<std::byte> bytes;
  /// The type of their elements, if they are to be added to what is there.
  std::optional<DType> adds;
};

class DelayedPuts final : public Monitor {
 public:
  DelayedPuts(std::mt19937_64& random, bool holds_adds)
      : random_(random), holds_adds_(holds_adds) {}

  Outcome visit(const Probe& probe) override {
    const Site& site = probe.site;
    std::map<int, Route>& routes = routes_[probe.block.number];
    const bool completes =
        site.releases() || site.code == OpCode::arrive || site.code == OpCode::quiet;
    for (auto& [pe, route] : routes) {
      if (site.code == OpCode::yield) abandon(route);
      if (site.code == OpCode::fence) route.is_fenced = true;
      if (completes) land(route);
    }
    if (site.code == OpCode::yield) {
      routes_.erase(probe.block.number);
      if (held_bytes_ > kMostHeldBytes) land(orphans_);
    }
    if (!site.is_access() || probe.array().pe == probe.block.launch->pe) return probe.proceed();

    Route& route = routes[probe.array().pe];
    footprint_.find(probe);
    const auto overlaps = [&](const Run& run) { return route.overlaps(run); };
    if ((route.is_fenced && site.writes()) || std::ranges::any_of(footprint_.runs(), overlaps)) {
      land(route);
    }
    const bool is_put = site.writes() && (!site.is_atomic() || is_late_add(site));
    return is_put ? hold(probe, route) : probe.proceed();
  }

  void finish() override { land(orphans_); }

  [[nodiscard]] bool withholds() const override { return held_adds_ > 0; }

  /// An add may be meant for a flag, and must then land in the end with nothing to force it.
  void deliver() override {
    const auto lands = [this](const auto& entry) {
      if (entry.second.adds) write(entry.first, entry.second);
      return entry.second.adds.has_value();
    };
    for (auto& [block, routes] : routes_) {
      for (auto& [pe, route] : routes) std::erase_if(route.held, lands);
    }
    std::erase_if(orphans_, lands);
  }

 private:
  using Pieces = std::vector<std::pair<std::byte*, Piece>>;

  /// What one block has under way to one PE.
  struct Route {
    std::map<std::byte*, Piece> held;
    /// It must land before the block's next write to that PE.
    bool is_fenced = false;

    [[nodiscard]] bool overlaps(const Run& run) const {
      const auto after = held.lower_bound(run.end());
      return after != held.begin() &&
             std::prev(after)->first + std::prev(after)->second.bytes.size() > run.start;
    }
  };

  /// An add to one element is as likely a flag that overtakes a put, as a put. The lot is drawn
  /// even where no add is held, so that the seed's later choices stay the same.
  bool is_late_add(const Site& site) {
    return site.code == OpCode::atomic && site.order == ir::Order::relaxed &&
           !site.result_is_used &&
           site.attributes.get<ir::Combine>(ir::Attr::combine) == ir::Combine::add &&
           (ir::element_count(site.shape) > 1 || random_() % 2 == 0) && holds_adds_;
  }

  void abandon(Route& route) {
    for (auto& [start, piece] : route.held) orphans_.emplace_back(start, std::move(piece));
    route = {};
  }

  /// Lets the step write, or add to zeros, and then swaps the outcome for what was there.
  Outcome hold(const Probe& probe, Route& route) {
    const DType dtype = probe.site.first.dtype;
    const std::optional<DType> adds = probe.site.is_atomic() ? std::optional(dtype) : std::nullopt;
    std::vector<Run> runs = footprint_.runs();
    std::ranges::sort(runs, {}, &Run::start);
    Pieces pieces;
    for (std::byte* covered = nullptr; const Run& run : runs) {
      std::byte* const start = std::max(run.start, covered);
      if (start < run.end()) pieces.emplace_back(start, Piece{{start, run.end()}, adds});
      covered = std::max(covered, run.end());
    }
    if (adds) {
      footprint_.for_each_element(probe.width(), [&](std::byte* element) {
        std::fill_n(element, probe.width(), std::byte{0});
        // Only the negative zero leaves every float that is added to it as it is.
        if (is_float(dtype)) element[probe.width() - 1] = std::byte{0x80};
      });
    }
    const Outcome outcome = probe.proceed();
    for (auto& [start, piece] : pieces) {
      std::swap_ranges(piece.bytes.begin(), piece.bytes.end(), start);
      held_bytes_ += piece.bytes.size();
      held_adds_ += adds ? 1 : 0;
      route.held.emplace(start, std::move(piece));
    }
    return outcome;
  }

  void land(Route& route) {
    // A block's own pieces never overlap, and no other block runs until all have landed.
    for (const auto& [start, piece] : route.held) write(start, piece);
    route = {};
  }

  void land(Pieces& pieces) {
    // By hand, since `std::shuffle` may differ between libraries, and a seed must not.
    for (; !pieces.empty(); pieces.pop_back()) {
      std::swap(pieces[random_() % pieces.size()], pieces.back());
      write(pieces.back().first, pieces.back().second);
    }
  }

  void write(std::byte* start, const Piece& piece) {
    held_bytes_ -= piece.bytes.size();
    if (!piece.adds) {
      std::ranges::copy(piece.bytes, start);
      return;
    }
    --held_adds_;
    const std::size_t width = byte_width(*piece.adds);
    for (std::size_t at = 0; at < piece.bytes.size(); at += width) {
      sync::AtomicAccess access{start + at, 0, 0};
      std::memcpy(&access.operand, &piece.bytes[at], width);
      sync::apply(sync::Atomic::add, *piece.adds, {&access, 1});
    }
  }

  std::mt19937_64& random_;
  const bool holds_adds_;
  /// By block and PE, and so in an order that is the same in every run.
  std::map<std::int64_t, std::map<int, Route>> routes_;
  Pieces orphans_;  // of blocks that have ended
  std::size_t held_bytes_ = 0;
  std::size_t held_adds_ = 0;
  Footprint footprint_;
};

}  // namespace

std::unique_ptr<Monitor> make_delayed_puts(std::mt19937_64& random, bool holds_adds) {
  return std::make_unique<DelayedPuts>(random, holds_adds);
}

}  // namespace tilewire::cpu
