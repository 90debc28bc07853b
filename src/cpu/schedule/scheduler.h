#pragma once

#include <span>

#include "cpu/block.h"

namespace tilewire::cpu {

/// How many blocks of one launch may have started and not ended, which bounds its memory.
std::int64_t resident_limit(const Code& code);

/// Runs the grid on this thread and, if it proves long enough, on spare ones too. Every frame
/// starts with `preamble`.
void run_grid(const LaunchContext& launch, std::span<const std::byte> preamble,
              const sync::InterruptPoll& poll);

}  // namespace tilewire::cpu
