#pragma once

#include <optional>
#include <set>
#include <span>

#include "cpu/block.h"
#include "ir/ir.h"

/// How the checker, the timeline and their like follow a launch. Such a launch runs a copy of the
/// code whose steps report to monitors, so any other launch pays nothing.
namespace tilewire::cpu {

/// How the value that a wait or an atomic access reads can change what its block goes on to do.
/// `by_comparisons` includes the tests of bits, as in `value >> pe & 1`.
enum class Steers : std::uint8_t { never, by_comparisons, freely };

/// What a monitor needs to know of the operation behind an instruction. The start and the end of a
/// block are `enter_block` and `yield`, and the jump of a loop that polls is `for_` or `loop`.
/// `next_transfer` precedes each transfer, with its number, and follows the last, with no operand.
struct Site {
  ir::OpCode code;
  Location location;
  ir::Attributes attributes;
  ir::Order order = ir::Order::weak;
  bool has_result = false;
  bool result_is_used = false;
  bool takes_team = false;
  int operand_count = 0;
  /// Of the first operand, which for an access is the array.
  ir::Type first;
  /// The parameters that this array may be a view of.
  std::set<std::size_t> parameters;
  /// Of the tile that an access moves.
  ir::Shape shape;
  Steers steers = Steers::never;
  /// Whether what the blocks do may depend on the order in which they come here, as at a lock.
  bool contends = false;
  /// The number of an access that reads a value, or those of all that a predicate may get it from.
  std::vector<int> readers;

  static Site of(const ir::Op& op);

  [[nodiscard]] bool awaits_flag() const {
    return code == ir::OpCode::wait || code == ir::OpCode::wait_any;
  }
  [[nodiscard]] bool reads_flag() const { return awaits_flag() || code == ir::OpCode::test; }
  [[nodiscard]] bool is_update() const {
    return code == ir::OpCode::atomic || code == ir::OpCode::atomic_cas;
  }
  /// Its operands are a value that `Steers::by_comparisons`, and a bound, a mask or a shift for it.
  [[nodiscard]] bool is_predicate() const {
    return code == ir::OpCode::compare || code == ir::OpCode::bit_and || code == ir::OpCode::shr;
  }
  [[nodiscard]] bool reads() const { return (ir::info(code).effects & ir::kReads) != 0; }
  [[nodiscard]] bool writes() const { return (ir::info(code).effects & ir::kWrites) != 0; }
  [[nodiscard]] bool is_access() const { return first.is_array() && (reads() || writes()); }
  [[nodiscard]] bool is_collective() const {
    return (ir::info(code).effects & ir::kCollective) == ir::kCollective;
  }
  /// Signals and waits count as atomic accesses that release and acquire.
  [[nodiscard]] bool is_atomic() const { return order != ir::Order::weak; }
  [[nodiscard]] bool releases() const {
    return writes() && (order == ir::Order::release || order == ir::Order::acq_rel);
  }
  [[nodiscard]] bool acquires() const {
    return reads() && (order == ir::Order::acquire || order == ir::Order::acq_rel);
  }
};

/// A block that is about to run a step.
class Probe {
 public:
  Probe(Block& block, const Site& site, const Slot* slots, const Step& step,
        std::span<Monitor* const> later)
      : block(block), site(site), slots_(slots), step_(step), later_(later) {}

  /// Runs the step, through the monitors that come after the caller.
  [[nodiscard]] Outcome proceed() const;

  [[nodiscard]] Slot result() const { return slots_[0]; }
  [[nodiscard]] Slot operand(int i) const { return slots_[i + (site.has_result ? 1 : 0)]; }
  [[nodiscard]] const ArrayView& array() const { return block.get<ArrayView>(operand(0)); }
  [[nodiscard]] int width() const { return byte_width(site.first.dtype); }
  /// The last operand: what a signal or an atomic gives, or a wait compares with.
  [[nodiscard]] std::int64_t flag_value() const {
    return block.integer(operand(site.operand_count - 1), width());
  }
  /// For a `wait_any` that has returned: the flag that ended it.
  [[nodiscard]] std::byte* chosen_flag() const {
    const std::int64_t index = block.get<std::int32_t>(result());
    return array().data + index * array().axes()[0].stride * width();
  }
  [[nodiscard]] ir::Team team() const;

  Block& block;
  const Site& site;

 private:
  const Slot* slots_;
  const Step& step_;
  std::span<Monitor* const> later_;
};

/// Follows one launch, on all its threads.
class Monitor {
 public:
  virtual ~Monitor() = default;
  /// Returns what `probe.proceed()` does. A step that parks comes here again.
  virtual Outcome visit(const Probe& probe) = 0;
  /// Every block has ended without an error.
  virtual void finish() {}

  /// Whether it holds back a write that some block may be waiting for.
  [[nodiscard]] virtual bool withholds() const { return false; }
  /// Lets one such write land.
  virtual void deliver() {}
};

/// `code`, with each step that has a site passing through `LaunchContext::monitors`.
Code with_probes(Code code);

/// An aligned integer of `width` bytes, read atomically and extended by its sign.
std::int64_t read_word(const std::byte* address, int width);

}  // namespace tilewire::cpu
