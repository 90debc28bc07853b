#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ir/builder/operand.h"

/// The language's typing rules, shared by every front end. `Builder` holds the kernel under
/// construction and its control flow; operations.h has the operations, which check their operands,
/// promote, broadcast and fold them, and emit the explicit form that ops.def asks for.
namespace tilewire::ir::build {

inline constexpr int kMaxOperations = 100'000;
inline constexpr int kMaxNesting = 128;

/// Appends operations to the end of one region at a time.
///
/// A front end learns what flows out of a branch or loop only after it has built the inside. So a
/// control operation starts bare, and gains carried values, results and terminators later:
///
///     Op& branch = builder.begin_if(condition);
///     builder.move_to(branch.region(0));   ... x = ...
///     builder.move_to(branch.region(1));   ... y = ...
///     builder.move_to(*branch.parent);
///     Operand either = builder.add_result(branch, x);
///     builder.terminate(branch.region(0), OpCode::yield, {x});
///     builder.terminate(branch.region(1), OpCode::yield, {y});
///
/// A region whose end cannot be reached needs no terminator.
class Builder {
 public:
  /// `n_pes` is zero for a kernel that runs outside a world.
  Builder(std::string name, Hints hints, int n_pes = 0);

  [[nodiscard]] int n_pes() const { return kernel_.n_pes; }

  /// `static_shape` and `static_strides` are empty, or have an entry for each axis.
  Operand add_parameter(const Type& type, std::string name, ArrayFacts facts = {},
                        StaticAxes static_shape = {}, StaticAxes static_strides = {});

  /// What is known of `array` if it is a parameter; else nothing.
  [[nodiscard]] ArrayFacts facts_of(const Operand& array) const;

  /// Ends the kernel, which is taken to stand at the current location, and gives it away.
  Kernel finish();

  [[nodiscard]] const Location& location() const { return location_; }
  void set_location(Location location) { location_ = std::move(location); }

  /// Names a value after the first variable that holds it.
  void suggest_name(const Operand& operand, const std::string& name) const;

  // ---- Unchecked emission, for the operations

  Op& add(OpCode code, const Operands& operands = {}, const std::vector<Type>& results = {},
          Attributes attrs = {});
  Operand emit(OpCode code, const Operands& operands, const Type& type, Attributes attrs = {});
  /// A tile with the strict constant `element` everywhere.
  Operand splat(const Operand& element, const Shape& shape);
  [[nodiscard]] Operand operand_for(Value* value) const;

  // ---- Control flow

  [[nodiscard]] Region& region() const { return *region_; }
  void move_to(Region& region) { region_ = &region; }
  /// How many branches and loops are around the current region.
  [[nodiscard]] int nesting() const;
  /// Whether the current region may read `operand`.
  [[nodiscard]] bool can_see(const Operand& operand) const;

  Op& begin_if(const Operand& condition);
  /// The bounds are signed scalars of one dtype, and so is the region's first argument.
  Op& begin_for(const Operand& start, const Operand& stop, const Operand& step);
  Op& begin_loop();

  /// Makes `loop` carry a value, and returns it as the body sees it. An `initial` that is defined
  /// inside the loop gives only the type.
  Operand carry(Op& loop, const Operand& initial);
  Operand add_result(Op& op, const Operand& like);
  /// An absent operand stands for one that nothing reads on this path.
  void terminate(Region& region, OpCode code, const std::vector<std::optional<Operand>>& operands);

  /// The last operation of the current region, or null.
  [[nodiscard]] Op* mark() const;
  /// Moves what followed `mark` into a new loop, so that `break` can leave it early. That is how a
  /// function returns: `finish` turns a loop that never repeats into plain branches if it can.
  Op& enclose_in_loop(Op* mark);
  /// Takes `op` out of the kernel, to build it again.
  void discard(Op& op);

 private:
  Op& begin_control(OpCode code, const Operands& operands, int regions);
  Value* materialise(const Operand& operand, Cursor& cursor) const;
  [[nodiscard]] Operand operand_like(Value* value, const Operand& like) const;
  Cursor cursor_for(OpCode code, const Operands& operands, const std::vector<Type>& results) const;

  Kernel kernel_;
  Region* region_;
  Location location_;
  std::uint64_t serial_;
  int operation_count_ = 0;
  // Operands may still point here, and must be refused rather than dangle.
  std::unique_ptr<Region> discarded_ = std::make_unique<Region>();
};

}  // namespace tilewire::ir::build
