#include <functional>
#include <string_view>

#include "cpu/block.h"
#include "support/format.h"

namespace tilewire::cpu {

void Block::observe(Slot slot, std::size_t bytes) {
  observed += std::hash<std::string_view>{}({elements<const char>(slot), bytes}) + slot;
}

std::string Block::describe() const {
  return format("{}block ({}) of kernel '{}'{}",
                launch->world != nullptr ? format("PE {}, ", launch->pe) : "", join(id),
                launch->code->kernel_name, at_line(location()));
}

std::string at_line(const Location& location) {
  return location ? format(" at {}:{}", location->file, location->line) : "";
}

Outcome run(Block& block, std::int64_t& fuel) {
  const Instruction* const first = block.launch->code->instructions.data();
  std::byte* const frame = block.frame.get();
  for (const Instruction* instruction = first + block.position;;) {
    const Slot* slots = instruction->slots.data();
    if (instruction->loop != nullptr) {
      instruction->loop(frame + slots[0], frame + slots[1], frame + slots[2], frame + slots[3],
                        instruction->count);
      ++instruction;
      continue;
    }
    block.position = static_cast<std::uint32_t>(instruction - first);
    const Outcome outcome = instruction->step(block, slots);
    if (outcome == Outcome::next) {
      ++instruction;
      continue;
    }
    if (outcome == Outcome::park || outcome == Outcome::end) return outcome;
    fuel -= instruction->jump_cost;
    block.position = instruction->target;
    if (outcome == Outcome::spin) return outcome;
    if (fuel < 0) return Outcome::pause;
    instruction = first + instruction->target;
  }
}

}  // namespace tilewire::cpu
