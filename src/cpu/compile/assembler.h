#pragma once

#include <map>
#include <utility>
#include <vector>

#include "cpu/code.h"

namespace tilewire::cpu {

/// Collects instructions over as many slots as they like, and then plans a frame in which slots
/// that are never alive together share their memory.
class Assembler {
 public:
  using Position = std::uint32_t;

  /// Bit i: the result, slot 0, may share its memory with slot i.
  using InPlace = std::uint32_t;

  Slot add_slot(std::size_t bytes);
  /// A slot in the preamble, which starts as zeros.
  Slot add_fixed_slot(std::size_t bytes);
  /// A slot in the preamble that holds the low `width` bytes of `bits`.
  Slot constant(std::uint64_t bits, int width);

  void set_location(Location location) { location_ = std::move(location); }

  /// `cost` is beyond that of any instruction.
  Position add(Step step, std::vector<Slot> slots, std::int64_t cost = 0, InPlace in_place = 0);
  void add(Loop loop, std::int64_t count, std::vector<Slot> slots, InPlace in_place);

  /// Gives the latest instruction a site.
  void mark(std::shared_ptr<const Site> site) { instructions_.back().site = std::move(site); }

  /// The position of the next instruction, as a place to jump to.
  Position label();
  /// A jump backwards must be the last instruction of its loop.
  void set_target(Position jump, Position target);

  /// Tries to make the instruction that computes `from` put it straight into `to`, which saves a
  /// move at the end of a region. Neither may be read afterwards for its present value.
  bool redirect(Slot from, Slot to);

  /// Fills in the instructions, the frame and the cost, and places the parameters.
  void finish(Code& code);

 private:
  static constexpr Position kNever = ~Position{0};

  struct SlotPlan {
    std::size_t bytes;
    bool fixed = false;
    Position first = kNever;  // the first and last instruction that name it
    Position last = 0;
    Slot offset = 0;
  };

  Position append(Instruction instruction, std::int64_t cost, InPlace in_place);
  void keep_alive_through_loops();
  std::size_t place_slots();

  std::vector<Instruction> instructions_;
  std::vector<InPlace> in_place_;
  std::vector<std::int64_t> cost_before_{0};  // each instruction, and the end
  std::vector<SlotPlan> slots_;
  std::vector<std::pair<Position, Position>> loops_;  // inner ones come first
  std::vector<std::byte> preamble_;
  std::map<std::pair<std::uint64_t, int>, Slot> constants_;
  Position straight_since_ = 0;  // no jump lands after this
  Location location_;
};

}  // namespace tilewire::cpu
