#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "ir/attributes.h"
#include "ir/op_table.h"
#include "ir/type.h"
#include "tilewire/error.h"

/// The tile IR: typed SSA with structured control flow. A kernel is one region, the program of one
/// block. A region may read every value that is defined before it in the regions around it.
namespace tilewire::ir {

struct Op;
struct Region;

struct Value {
  Type type;
  std::string name;          // the user's variable, if any: arbitrary text, and not unique
  Op* op = nullptr;          // null for a region's argument
  Region* region = nullptr;  // null for an operation's result
};

using Values = std::vector<Value*>;
using OpList = std::list<std::unique_ptr<Op>>;

struct Op {
  OpCode code{};
  Values operands;
  std::vector<std::unique_ptr<Value>> results;
  Attributes attrs;
  std::vector<std::unique_ptr<Region>> regions;
  Location location;
  Region* parent = nullptr;
  OpList::iterator position;  // in `parent->ops`

  [[nodiscard]] bool has(Effects effects) const {
    return (info(code).effects & effects) == effects;
  }
  [[nodiscard]] Value* result(std::size_t i = 0) const { return results.at(i).get(); }
  [[nodiscard]] Region& region(std::size_t i = 0) const { return *regions.at(i); }
  Value* add_result(Type type);
  Region& add_region();

  /// Destroys this operation, whose results must have no uses left.
  void erase();
};

struct Region {
  std::vector<std::unique_ptr<Value>> arguments;
  OpList ops;
  Op* parent = nullptr;  // null for a kernel's body

  [[nodiscard]] Value* argument(std::size_t i) const { return arguments.at(i).get(); }
  [[nodiscard]] Op& terminator() const { return *ops.back(); }
  Value* add_argument(Type type, std::string name = "");
};

/// What a launch knows of an array argument, or of every array of a list. Bit k is axis k.
struct ArrayFacts {
  bool aligned = false;               // the address is a multiple of 16 bytes
  std::uint32_t unit_strides = 0;     // the stride is 1
  std::uint32_t aligned_strides = 0;  // the stride is a positive multiple of 16 bytes
  bool is_restrict = false;           // the kernel itself orders it with what it overlaps

  bool operator==(const ArrayFacts&) const = default;
};

/// Whose memory a parameter may share.
struct Alias {
  /// The parameters of one group may overlap each other, and themselves. Zero overlaps nothing.
  int group = 0;
  /// The group's parameters are one and the same view, whose elements are distinct.
  bool identical = false;

  auto operator<=>(const Alias&) const = default;
};

/// An entry for each parameter, or none if they all lie apart.
using Aliasing = std::vector<Alias>;

/// The options of `ct.kernel`. Zero leaves the choice to the compiler.
struct Hints {
  int num_ctas = 0;
  int occupancy = 0;
  int num_worker_warps = 0;
  int opt_level = 3;
  bool cooperative = false;
  bool maps_in_shared = false;  // the device edits tensor maps in shared memory, not in place

  bool operator==(const Hints&) const = default;
};

/// Its parameters, the arguments of `body`, are scalars, arrays, lists and teams.
struct Kernel {
  std::string name;
  std::unique_ptr<Region> body = std::make_unique<Region>();
  std::vector<ArrayFacts> facts;  // one for each parameter
  Hints hints;
  Location location;
  int n_pes = 0;  // of the world that it was built for; zero if there was none
  Aliasing aliasing;

  Value* add_parameter(Type type, std::string parameter_name, ArrayFacts array_facts = {});
};

inline bool is_parameter(const Value* value) {
  return value->op == nullptr && value->region->parent == nullptr;
}

/// The team that `op` is given; null if it has none, and so means the world.
Value* team_of(const Op& op);
/// How many PEs that team, or else the kernel's world, has.
int members_of(const Op& op, const Kernel& kernel);

/// Whether its result is another way to address the same copy of its first operand.
bool makes_view(const Op& op);

/// The `multicast` or `multimem` that `array` is a view of; null if there is none.
Op* multicast_of(const Value* array);

/// A place in a region at which operations are added, one after another, with no type checking.
class Cursor {
 public:
  static Cursor at_end(Region& region, Location location = nullptr);
  static Cursor at_start(Region& region, Location location = nullptr);
  /// These two take their source location from `op`.
  static Cursor before(Op& op);
  static Cursor after(Op& op);

  /// The first place at which `value` can be used.
  static Cursor after_definition(const Value& value, Location location);

  Op& add(OpCode code, Values operands = {}, const std::vector<Type>& results = {},
          Attributes attrs = {});

  /// Adds an operation with one result, and returns that.
  Value* value(OpCode code, Values operands, const Type& type, Attributes attrs = {});

  /// A tile of `type` filled with a small whole number.
  Value* constant(const Type& type, std::int64_t number);

  /// Moves `op` here from wherever it is.
  void take(Op& op);

  [[nodiscard]] Region& region() const { return *region_; }
  [[nodiscard]] const Location& location() const { return location_; }
  void set_location(Location location) { location_ = std::move(location); }

 private:
  Cursor(Region& region, OpList::iterator next, Location location)
      : region_(&region), next_(next), location_(std::move(location)) {}

  Region* region_;
  OpList::iterator next_;
  Location location_;
};

/// Visits every operation in program order, each before those of its regions.
void walk(const Region& region, const std::function<void(Op&)>& visit);

/// Every operation in the order of `walk`, for a pass that changes the region as it goes.
std::vector<Op*> all_ops(const Region& region);

using ValueMap = std::unordered_map<const Value*, Value*>;

/// Makes every operand that is a key of `replacements` its value, following chains.
void replace_uses(const Region& region, const ValueMap& replacements);

/// Copies `op` with its regions. Operands go through `copies`, which gains the new values.
Op& clone(const Op& op, Cursor& cursor, ValueMap& copies);
Kernel clone(const Kernel& kernel);
/// A copy for arguments that overlap in another way.
Kernel with_aliasing(const Kernel& kernel, Aliasing aliasing);

/// Makes every use of `old`'s result `i` a use of `heir`'s result `j`, by swapping the two values.
void swap_results(Op& old, std::size_t i, Op& heir, std::size_t j);

/// The operation that a terminator hands its operands to: for `continue` and `break` the innermost
/// loop, and for `yield` the owner of its region. Null if there is none.
Op* target_of(const Op& terminator);

}  // namespace tilewire::ir
