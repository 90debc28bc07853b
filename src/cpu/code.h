#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "cpu/simd/loops.h"
#include "ir/type.h"
#include "tilewire/error.h"

/// A kernel as the CPU runs it: a flat list of instructions over a frame. The frame holds every
/// value of one block, so a block can stop between any two instructions and go on later, on any
/// thread.
namespace tilewire::cpu {

struct Block;
struct Site;

/// Where a value lies: its byte offset in the frame. Until the frame is planned, just a number.
using Slot = std::uint32_t;

enum class Outcome : std::uint8_t {
  next,
  jump,   // to the instruction's target
  spin,   // jump, but first let other blocks run: this one polls memory in vain
  park,   // run this instruction again once `Block::wait` is over
  end,    // of the block
  pause,  // never from a step: the thread's fuel is spent, and the scheduler should look around
};

/// An instruction's work, with all that is known at compile time bound into it. It gets the
/// instruction's slots. An `Error` that it throws gains the block, the PE and the source line.
using Step = std::function<Outcome(Block& block, const Slot* slots)>;

struct Instruction {
  /// Either this, over `count` elements of the four slots, or `step`.
  Loop loop = nullptr;
  std::uint32_t count = 0;
  std::uint32_t target = 0;
  /// The fuel that a jump burns: for the end of a loop, the cost of one iteration.
  std::int64_t jump_cost = 0;
  /// The result, if there is one, comes first.
  std::vector<Slot> slots;
  Step step;
  Location location;
  /// Null unless monitors have an interest in it.
  std::shared_ptr<const Site> site;
};

/// Costs and fuel are rough times, in units of one simple operation on one element of a long tile.
inline constexpr std::int64_t kInstructionCost = 32;

struct Parameter {
  ir::Type type;
  std::string name;
  Slot slot = 0;
  bool counts_epoch = false;
};

struct Code {
  std::string kernel_name;
  Location location;
  std::vector<Parameter> parameters;
  std::vector<Instruction> instructions;
  /// The start of every frame, which no instruction writes: constants, and room for the arguments.
  std::vector<std::byte> preamble;
  std::size_t frame_bytes = 0;
  /// Of one block, counting one iteration of each loop.
  std::int64_t cost = 0;
  /// A block may park or spin.
  bool suspends = false;
  bool cooperative = false;
  bool needs_world = false;
  /// The first block makes them, so even an empty grid has one.
  bool has_transfers = false;
};

}  // namespace tilewire::cpu
