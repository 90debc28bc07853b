#pragma once

#include <cfenv>
#include <span>

#include "cpu/block.h"

/// What the two schedulers have in common.
namespace tilewire::cpu {

/// The work between two safepoints, some tens of microseconds. Waking a thread takes about as
/// long, so a launch with less than this stays on its caller.
inline constexpr std::int64_t kFuel = 1 << 18;

/// Results must not depend on the rounding or flushing that some other library left switched on.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    fegetmode(&saved_);
    fesetmode(FE_DFL_MODE);
  }
  ~DefaultFloatEnvironment() { fesetmode(&saved_); }

 private:
  femode_t saved_;
};

Block make_block(const LaunchContext& launch, std::span<const std::byte> preamble);

/// Puts `block` at the start of the block with that linear id.
inline void become(Block& block, std::int64_t number) {
  const ir::Grid& grid = block.launch->grid;
  block.position = 0;
  block.number = number;
  block.id = {};
  if (number == 0) return;  // The grid may be empty.
  block.id = {static_cast<std::int32_t>(number % grid[0]),
              static_cast<std::int32_t>(number / grid[0] % grid[1]),
              static_cast<std::int32_t>(number / grid[0] / grid[1])};
}

/// As `run`, but an error gains the block, the PE and the line.
Outcome run_naming_block(Block& block, std::int64_t& fuel);

/// For a deadlock. `lowest` is the lowest of the `parked` blocks, and `started` have started.
std::string describe_parked(const Block& lowest, std::size_t parked, std::int64_t started);

/// Throws if a parked block has waited for too long.
void check_wait(const Block& block);

}  // namespace tilewire::cpu
