#include <algorithm>
#include <optional>

#include "cpu/steps/array_access.h"
#include "cpu/steps/steps.h"
#include "cpu/steps/team_operand.h"
#include "cpu/world_state.h"
#include "support/format.h"
#include "sync/flag_values.h"
#include "sync/team_ranks.h"

namespace tilewire::cpu {
namespace {

using ir::Attr;
using ir::Compare;
using ir::OpCode;

const ir::Symmetric& symmetric_of(const Block& block, const ArrayView& array) {
  if (array.symmetric != nullptr) return *array.symmetric;
  throw Error(ErrorKind::comm,
              format("'{}' is not a symmetric array; allocate it with world.empty, world.zeros or "
                     "world.array",
                     block.name_of(array.parameter)));
}

Step my_pe_step(const ir::Op& op) {
  return [team = TeamOperand(op)](Block& block, const Slot* slots) {
    block.get<std::int32_t>(slots[0]) = sync::rank_of(team.read(block, slots), block.launch->pe);
    return Outcome::next;
  };
}

Outcome read_epoch(Block& block, const Slot* slots) {
  block.get<std::uint32_t>(slots[0]) =
      *symmetric_of(block, block.get<ArrayView>(slots[1])).epoch + 1;
  return Outcome::next;
}

Step peer_step(const ir::Op& op) {
  return [bytes = ArrayView::bytes(op.result()->type.rank), operand = TeamOperand(op)](
             Block& block, const Slot* slots) {
    const ir::Team team = operand.read(block, slots);
    const std::int32_t rank = block.get<std::int32_t>(slots[2]);
    require_member("pe", rank, team);
    const int pe = sync::member_of(team, rank);
    std::memcpy(block.at(slots[0]), block.at(slots[1]), bytes);
    auto& view = block.get<ArrayView>(slots[0]);
    const auto offsets = symmetric_of(block, view).peer_offsets;
    if (offsets[pe] == ir::kNoCopy) {
      throw Error(ErrorKind::comm,
                  format("PE {} has no copy of '{}': it is outside the team that allocated it", pe,
                         block.name_of(view.parameter)));
    }
    view.data += offsets[pe] - offsets[view.pe];
    view.pe = pe;
    return Outcome::next;
  };
}

/// Mapped memory is written in place, so only writes to other machines can still be under way.
Outcome complete_writes(Block& block, const Slot* /*slots*/) {
  block.launch->world->quiet();
  return Outcome::next;
}

/// The operands of a signal or a wait, which are (array, coordinates..., value).
class FlagOperands {
 public:
  explicit FlagOperands(const ir::Type& array)
      : dtype(array.dtype),
        width(byte_width(array.dtype)),
        rank_(array.rank),
        index_width_(byte_width(array.index_dtype)) {}

  [[nodiscard]] std::byte* address(const Block& block, const Slot* slots) const {
    const auto& array = block.get<ArrayView>(slots[0]);
    std::byte* flag = array.data;
    for (int k = 0; k < rank_; ++k) {
      const auto [extent, stride] = array.axes()[k];
      const std::int64_t index = block.integer(slots[1 + k], index_width_);
      if (index < 0 || index >= extent) {
        throw Error(ErrorKind::comm, format("the flag {} is out of range: axis {} has extent {}",
                                            name(block, slots), k, extent));
      }
      flag += index * stride * width;
    }
    return flag;
  }

  [[nodiscard]] std::int64_t value(const Block& block, const Slot* slots) const {
    return block.integer(slots[1 + rank_], width);
  }

  /// Such as "ready[3]".
  [[nodiscard]] std::string name(const Block& block, const Slot* slots) const {
    const auto& array = block.get<ArrayView>(slots[0]);
    const auto index = [&](Slot slot) { return std::to_string(block.integer(slot, index_width_)); };
    return format("{}[{}]{}", block.name_of(array.parameter),
                  join(std::span(slots + 1, rank_), ", ", index),
                  array.pe == block.launch->pe ? "" : format(" of PE {}", array.pe));
  }

  DType dtype;
  int width;

 private:
  int rank_;
  int index_width_;
};

Step signal_step(const ir::Op& op) {
  return [flag = FlagOperands(op.operands[0]->type),
          operation = sync::atomic_of(op.attrs.get<ir::Combine>(Attr::combine))](
             Block& block, const Slot* slots) {
    sync::AtomicAccess access{flag.address(block, slots),
                              static_cast<std::uint64_t>(flag.value(block, slots))};
    block.launch->world->quiet();
    update(block, block.get<ArrayView>(slots[0]), operation, flag.dtype, {&access, 1});
    return Outcome::next;
  };
}

struct Comparison {
  explicit Comparison(const ir::Op& op)
      : relation(op.attrs.get<Compare>(Attr::compare)),
        ordering(op.attrs.get<ir::FlagOrdering>(Attr::ordering)) {}

  Compare relation;
  ir::FlagOrdering ordering;
};

/// What a block asks of a flag.
struct FlagCondition {
  const Block& block;
  const ArrayView& array;
  DType dtype;
  Comparison compare;
  std::int64_t awaited;

  /// Acquires.
  [[nodiscard]] std::int64_t read(std::byte* address) const {
    sync::AtomicAccess access{address};
    update(block, array, sync::Atomic::read, dtype, {&access, 1});
    return sync::wrapped(access.operand, byte_width(dtype));
  }

  [[nodiscard]] bool is_met_by(std::int64_t seen) const {
    return sync::flag_passes(seen, compare.relation, awaited, byte_width(dtype), compare.ordering);
  }

  /// Such as ">= 3".
  [[nodiscard]] std::string describe() const {
    constexpr std::array kSymbols{">=", ">", "<=", "<", "==", "!="};
    return format("{} {}", kSymbols.at(static_cast<int>(compare.relation)), show(awaited));
  }

  [[nodiscard]] std::string show(std::int64_t value) const {
    if (dtype == DType::uint32) return std::to_string(static_cast<std::uint32_t>(value));
    if (dtype == DType::uint64) return std::to_string(static_cast<std::uint64_t>(value));
    return std::to_string(value);
  }
};

/// The one flag of a `wait` or a `test`. `slots` starts with the array.
class OneFlag {
 public:
  OneFlag(const Block& block, const Slot* slots, FlagOperands operands, Comparison compare)
      : slots_(slots),
        operands_(operands),
        address_(operands.address(block, slots)),
        condition_{block, block.get<ArrayView>(slots[0]), operands.dtype, compare,
                   operands.value(block, slots)} {}

  /// The flag's value, if it passes.
  [[nodiscard]] std::optional<std::int64_t> look() const {
    const std::int64_t seen = condition_.read(address_);
    return condition_.is_met_by(seen) ? std::optional(seen) : std::nullopt;
  }

  [[nodiscard]] std::string describe() const {
    return format("{} {}, and saw {}", operands_.name(condition_.block, slots_),
                  condition_.describe(), condition_.show(condition_.read(address_)));
  }

 private:
  const Slot* slots_;
  FlagOperands operands_;
  std::byte* address_;
  FlagCondition condition_;
};

/// The flags of a `wait_any`.
class AnyFlag {
 public:
  AnyFlag(const Block& block, const Slot* slots, FlagOperands operands, Comparison compare)
      : condition_{block, block.get<ArrayView>(slots[0]), operands.dtype, compare,
                   block.integer(slots[1], operands.width)} {
    if (count() == 0) throw Error(ErrorKind::comm, format("wait_any got no flag in '{}'", name()));
  }

  /// The index of the first flag that passes.
  [[nodiscard]] std::optional<std::int64_t> look() const {
    for (std::int64_t i = 0; i < count(); ++i) {
      if (condition_.is_met_by(read(i))) return i;
    }
    return std::nullopt;
  }

  [[nodiscard]] std::string describe() const {
    constexpr std::int64_t kMostShown = 8;
    std::vector<std::string> seen;
    for (std::int64_t i = 0; i < std::min(count(), kMostShown); ++i) {
      seen.push_back(condition_.show(read(i)));
    }
    return format("any of {} {}, and saw {}{}", name(), condition_.describe(), join(seen),
                  count() > kMostShown ? ", ..." : "");
  }

 private:
  [[nodiscard]] std::int64_t count() const { return condition_.array.axes()[0].extent; }
  [[nodiscard]] const std::string& name() const {
    return condition_.block.name_of(condition_.array.parameter);
  }
  [[nodiscard]] std::int64_t read(std::int64_t i) const {
    const ArrayView& array = condition_.array;
    return condition_.read(array.data + i * array.axes()[0].stride * byte_width(condition_.dtype));
  }

  FlagCondition condition_;
};

template <class Flags>
class FlagWait final : public Wait {
 public:
  explicit FlagWait(const Flags& flags) : flags_(flags) {}

  [[nodiscard]] bool is_over() const override { return flags_.look().has_value(); }
  [[nodiscard]] std::string describe() const override { return flags_.describe(); }

 private:
  Flags flags_;
};

template <class Flags>
Step wait_step(const ir::Op& op) {
  return [operands = FlagOperands(op.operands[0]->type), compare = Comparison(op),
          width = byte_width(op.result()->type.dtype)](Block& block, const Slot* slots) {
    const Flags flags(block, slots + 1, operands, compare);
    const std::optional<std::int64_t> result = flags.look();
    if (!result) {
      if (!block.wait) block.wait = std::make_unique<FlagWait<Flags>>(flags);
      return Outcome::park;
    }
    block.wait = nullptr;
    block.set_integer(slots[0], width, *result);
    return Outcome::next;
  };
}

Step test_step(const ir::Op& op) {
  return [operands = FlagOperands(op.operands[0]->type), compare = Comparison(op)](
             Block& block, const Slot* slots) {
    block.get<bool>(slots[0]) = OneFlag(block, slots + 1, operands, compare).look().has_value();
    block.observe(slots[0], 1);
    return Outcome::next;
  };
}

}  // namespace

Step watched_test_step(const ir::Op& op) {
  return
      [test = test_step(op), operands = FlagOperands(op.operands[0]->type),
       compare = Comparison(op), watch = 1 + op.operands.size()](Block& block, const Slot* slots) {
        const Outcome outcome = test(block, slots);
        if (block.get<bool>(slots[0]) || !is_overdue(block, slots[watch])) return outcome;
        const OneFlag flag(block, slots + 1, operands, compare);
        throw Error(ErrorKind::comm_timeout,
                    sync::timeout_message(block.launch->timeout_seconds, flag.describe()));
      };
}

Step comm_step(const ir::Op& op) {
  switch (op.code) {
    case OpCode::my_pe: return my_pe_step(op);
    case OpCode::epoch: return read_epoch;
    case OpCode::peer: return peer_step(op);
    case OpCode::signal: return signal_step(op);
    case OpCode::wait: return wait_step<OneFlag>(op);
    case OpCode::wait_any: return wait_step<AnyFlag>(op);
    case OpCode::test: return test_step(op);
    case OpCode::fence:
    case OpCode::quiet: return complete_writes;
    // A store has read its tile by the time that it returns.
    case OpCode::flush: return constant_step(Outcome::next);
    default:
      throw Error(ErrorKind::internal, format("the CPU cannot run {}", ir::info(op.code).name),
                  op.location);
  }
}

}  // namespace tilewire::cpu
