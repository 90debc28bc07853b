#include "cpu/compile/assembler.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "support/format.h"

namespace tilewire::cpu {
namespace {

static_assert(std::endian::native == std::endian::little,
              "scalars travel in the low bytes of a word");

constexpr std::size_t kCacheLineBytes = 64;
constexpr std::size_t kMostFrameBytes = std::size_t{1} << 30;

std::size_t round_up(std::size_t bytes, std::size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

}  // namespace

Slot Assembler::add_slot(std::size_t bytes) {
  slots_.push_back({std::bit_ceil(std::max(bytes, sizeof(std::uint64_t)))});
  return static_cast<Slot>(slots_.size() - 1);
}

Slot Assembler::add_fixed_slot(std::size_t bytes) {
  const Slot slot = add_slot(bytes);
  slots_[slot].fixed = true;
  slots_[slot].offset = static_cast<Slot>(preamble_.size());
  preamble_.resize(preamble_.size() + round_up(bytes, sizeof(std::uint64_t)));
  return slot;
}

Slot Assembler::constant(std::uint64_t bits, int width) {
  const auto [entry, is_new] = constants_.try_emplace({bits, width});
  if (is_new) {
    entry->second = add_fixed_slot(width);
    std::memcpy(&preamble_[slots_[entry->second].offset], &bits, width);
  }
  return entry->second;
}

Assembler::Position Assembler::append(Instruction instruction, std::int64_t cost,
                                      InPlace in_place) {
  const auto position = static_cast<Position>(instructions_.size());
  for (const Slot slot : instruction.slots) {
    slots_[slot].first = std::min(slots_[slot].first, position);
    slots_[slot].last = position;
  }
  instruction.location = location_;
  instructions_.push_back(std::move(instruction));
  in_place_.push_back(in_place);
  cost_before_.push_back(cost_before_.back() + kInstructionCost + cost);
  return position;
}

Assembler::Position Assembler::add(Step step, std::vector<Slot> slots, std::int64_t cost,
                                   InPlace in_place) {
  return append({.slots = std::move(slots), .step = std::move(step)}, cost, in_place);
}

void Assembler::add(Loop loop, std::int64_t count, std::vector<Slot> slots, InPlace in_place) {
  slots.resize(4, constant(0, 1));
  append({.loop = loop, .count = static_cast<std::uint32_t>(count), .slots = std::move(slots)},
         count, in_place);
}

Assembler::Position Assembler::label() {
  return straight_since_ = static_cast<Position>(instructions_.size());
}

void Assembler::set_target(Position jump, Position target) {
  instructions_[jump].target = target;
  if (target > jump) return;
  instructions_[jump].jump_cost = cost_before_[jump + 1] - cost_before_[target];
  loops_.emplace_back(target, jump);
}

bool Assembler::redirect(Slot from, Slot to) {
  SlotPlan& source = slots_[from];
  SlotPlan& target = slots_[to];
  if (source.fixed || source.first == kNever || source.first < straight_since_) return false;
  if (target.first != kNever && target.last > source.first) return false;
  const std::vector<Slot>& producer = instructions_[source.first].slots;
  for (std::size_t i = 1; i < producer.size(); ++i) {
    const bool shares = producer[0] == from && i < 32 && (in_place_[source.first] >> i & 1) != 0;
    if (producer[i] == to && !shares) return false;
  }
  for (Position position = source.first; position <= source.last; ++position) {
    std::ranges::replace(instructions_[position].slots, from, to);
  }
  target.first = std::min(target.first, source.first);
  target.last = source.last;
  source.first = kNever;
  return true;
}

void Assembler::keep_alive_through_loops() {
  for (const auto& [begin, end] : loops_) {
    for (Position position = begin; position <= end; ++position) {
      for (const Slot slot : instructions_[position].slots) {
        SlotPlan& plan = slots_[slot];
        if (plan.first < begin) plan.last = std::max(plan.last, end);
      }
    }
  }
}

/// One pass in program order. Sizes are powers of two, so a freed place fits a later slot of its
/// size exactly, and the one freed last is likeliest to be in the cache.
std::size_t Assembler::place_slots() {
  std::vector<std::vector<Slot>> dying(instructions_.size());
  for (Slot slot = 0; slot < slots_.size(); ++slot) {
    if (!slots_[slot].fixed && slots_[slot].first != kNever)
      dying[slots_[slot].last].push_back(slot);
  }
  std::size_t end = preamble_.size();
  std::map<std::size_t, std::vector<Slot>> free_offsets;
  std::vector<bool> placed(slots_.size());
  for (Position position = 0; position < instructions_.size(); ++position) {
    const std::vector<Slot>& named = instructions_[position].slots;
    const auto take_over_operand = [&](SlotPlan& result) {
      for (std::size_t i = 1; i < std::min<std::size_t>(named.size(), 32); ++i) {
        const SlotPlan& operand = slots_[named[i]];
        if ((in_place_[position] >> i & 1) == 0 || operand.bytes != result.bytes) continue;
        if (operand.first == position || std::erase(dying[position], named[i]) == 0) continue;
        result.offset = operand.offset;
        return true;
      }
      return false;
    };
    for (const Slot slot : named) {
      SlotPlan& plan = slots_[slot];
      if (plan.fixed || placed[slot]) continue;
      placed[slot] = true;
      if (slot == named[0] && take_over_operand(plan)) continue;
      if (std::vector<Slot>& offsets = free_offsets[plan.bytes]; !offsets.empty()) {
        plan.offset = offsets.back();
        offsets.pop_back();
      } else {
        end = round_up(end, std::min(plan.bytes, kCacheLineBytes));
        plan.offset = static_cast<Slot>(end);
        end += plan.bytes;
      }
    }
    for (const Slot slot : dying[position])
      free_offsets[slots_[slot].bytes].push_back(slots_[slot].offset);
  }
  return end;
}

void Assembler::finish(Code& code) {
  keep_alive_through_loops();
  code.frame_bytes = round_up(place_slots() + 1, kCacheLineBytes);
  if (code.frame_bytes > kMostFrameBytes) {
    throw Error(ErrorKind::unsupported,
                format("the tiles that are alive together in a block take {} MiB, and the limit on "
                       "the CPU is {} MiB; use smaller tiles",
                       code.frame_bytes >> 20, kMostFrameBytes >> 20),
                code.location);
  }
  for (Instruction& instruction : instructions_) {
    for (Slot& slot : instruction.slots) slot = slots_[slot].offset;
  }
  for (Parameter& parameter : code.parameters) parameter.slot = slots_[parameter.slot].offset;
  code.instructions = std::move(instructions_);
  code.preamble = std::move(preamble_);
  code.cost = cost_before_.back();
}

}  // namespace tilewire::cpu
