#include "cpu/schedule/scheduling.h"

#include <algorithm>

#include "support/format.h"
#include "sync/wait.h"

namespace tilewire::cpu {
namespace {

Error error_in(const Block& block, ErrorKind kind, const std::string& message) {
  return {kind, block.describe() + ": " + message, block.location()};
}

}  // namespace

Block make_block(const LaunchContext& launch, std::span<const std::byte> preamble) {
  void* memory = ::operator new(launch.code->frame_bytes, FrameDeleter::kAlignment);
  Block block{&launch, {static_cast<std::byte*>(memory), {}}};
  std::ranges::copy(preamble, block.frame.get());
  return block;
}

Outcome run_naming_block(Block& block, std::int64_t& fuel) {
  try {
    return run(block, fuel);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::race) throw;  // it names its own blocks
    throw error_in(block, error.kind(), error.what());
  }
}

std::string describe_parked(const Block& lowest, std::size_t parked, std::int64_t started) {
  std::string text = format("{} waits for {}", lowest.describe(), lowest.wait->describe());
  if (parked > 1) text += format("; {} of its blocks wait in all", parked);
  if (started < lowest.launch->blocks()) {
    text += format(
        "; blocks from {} on cannot start until one ends (only in a cooperative kernel "
        "may a block wait for a later one)",
        started);
  }
  return text;
}

void check_wait(const Block& block) {
  const double timeout_seconds = block.launch->timeout_seconds;
  if (!sync::has_timed_out(block.wait->since, timeout_seconds)) return;
  const std::string awaited = block.wait->describe();
  if (block.wait->is_over()) return;
  throw error_in(block, ErrorKind::comm_timeout, sync::timeout_message(timeout_seconds, awaited));
}

}  // namespace tilewire::cpu
