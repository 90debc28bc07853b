#include "cuda/lower/tiles/fit_registers.h"

#include <algorithm>
#include <optional>

#include "cuda/analysis/effects.h"
#include "cuda/analysis/live_tiles.h"
#include "cuda/lower/tiles/halving.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

/// Of an SM's 256 KiB.
constexpr std::int64_t kTileBytes = 200 * 1024;
/// These leave a thread of two warpgroups over 70 registers for all else.
constexpr std::int64_t kRoomyTileBytes = 160 * 1024;
constexpr int kMostHalvings = 8;

/// The kernel with its largest tile halved, along the axis that frees the most registers. Among
/// equals that is the longest, which keeps a product's tile square and so its loads few.
std::optional<Kernel> best_halving(const Kernel& kernel, const Peak& peak, std::int64_t enough) {
  const Shape& shape = peak.largest->type.shape;
  std::optional<Kernel> best;
  std::pair<std::int64_t, std::int64_t> least{peak.bytes + 1, 0};
  for (Axis axis = 0; axis < std::ssize(shape); ++axis) {
    Kernel copy = clone(kernel);
    if (shape[axis] == 1 || !halve(copy, peak_of_live_tiles(copy).largest, axis)) continue;
    const std::pair cost{std::max(peak_of_live_tiles(copy).bytes, enough), -shape[axis]};
    if (cost >= least) continue;
    least = cost;
    best = std::move(copy);
  }
  return best;
}

bool halve_if_above(std::int64_t bytes, Kernel& kernel, Remarks& remarks) {
  const Peak peak = peak_of_live_tiles(kernel);
  std::optional<Kernel> halved =
      peak.bytes > bytes ? best_halving(kernel, peak, bytes) : std::nullopt;
  if (!halved) return false;
  remarks.add(peak.largest->op != nullptr ? *peak.largest->op : *peak.largest->region->parent,
              "these tiles exceed the registers, so they run in pieces");
  kernel = std::move(*halved);
  return true;
}

}  // namespace

void fit_registers(Kernel& kernel, Remarks& remarks) {
  for (int halvings = 0; halvings < kMostHalvings; ++halvings) {
    if (!halve_if_above(kTileBytes, kernel, remarks)) break;
  }
}

bool halve_nearly_too_large(Kernel& kernel, Remarks& remarks) {
  return contains(*kernel.body, OpCode::mma) && halve_if_above(kRoomyTileBytes, kernel, remarks);
}

}  // namespace tilewire::cuda
