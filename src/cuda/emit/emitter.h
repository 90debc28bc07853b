#pragma once

#include <functional>
#include <set>
#include <string>
#include <unordered_map>

#include "cuda/analysis/index_patterns.h"
#include "cuda/emit/code.h"
#include "cuda/launch/interface.h"
#include "cuda/plan.h"
#include "passes/alignment.h"
#include "passes/flow.h"
#include "passes/origins.h"

/// Prints a lowered kernel as CUDA C++ over include/tilewire/device/. Every decision has been made
/// by the passes; here each operation becomes a few lines on arrays of registers.
namespace tilewire::cuda {

struct Emitted {
  Code code;
  Interface interface;
  int threads = 0;
};

Emitted emit(const ir::Kernel& kernel, const Plan& plan, ir::Schedule schedule,
             const std::string& entry);

/// What the files of this folder share while they print one kernel.
class Emitter {
 public:
  Emitter(const ir::Kernel& kernel, const Plan& plan);

  // ---- Values. A tile is an array of registers, or one variable if all its elements are equal.

  /// Element `index` of this thread's part of a tile; anything else as it is.
  [[nodiscard]] std::string at(const ir::Value* value, std::string_view index = "r") const;
  /// `at` for each, with commas between.
  [[nodiscard]] std::string list(const ir::Values& values) const;
  /// A pointer to a tile's registers, which it first fills in if the tile is one variable.
  std::string registers(const ir::Value* value);
  [[nodiscard]] bool is_uniform(const ir::Value* value) const { return names_.at(value).uniform; }
  [[nodiscard]] const std::vector<ir::Op*>& users(const ir::Value* value) { return uses_[value]; }

  /// Declares a variable that can be assigned, and returns a pointer to its registers.
  std::string declare(const ir::Value* value);
  /// Declares a value with the same `expression` in every element.
  void define(const ir::Value* value, const std::string& expression);
  /// Declares a tile whose register `r` is `expression`.
  void define_each(const ir::Value* value, const std::string& expression);
  void assign(const ir::Value* variable, const ir::Value* value);
  /// Lets `value` stand for an expression, or for another value's variable.
  void alias(const ir::Value* value, std::string expression) {
    names_[value] = {std::move(expression), true};
  }
  void share(const ir::Value* value, const ir::Value* other) { names_[value] = names_.at(other); }
  /// Declares the result of `op` with the value of an operand, in the operand's own registers if
  /// nothing reads that again.
  void take_over(const ir::Op& op, std::size_t operand);

  /// A name that nothing else has.
  std::string fresh(std::string_view hint);

  // ---- Threads

  /// A tile's layout; for one element, the layout in which every thread of the role has a copy.
  [[nodiscard]] ir::Layout layout(const ir::Value* value) const;
  /// The condition that this thread is the first of those with its copy of a tile, or "true".
  [[nodiscard]] static std::string owns(const ir::Layout& layout);
  /// The number of the element in register `r`.
  [[nodiscard]] static std::string element(const ir::Layout& layout);
  /// The head of a loop to `count`, in code for a tile of this layout. Past what a thread can hold
  /// it is not unrolled, which bounds the time to compile, and the tile lives in local memory.
  [[nodiscard]] std::string loop(std::string_view variable, std::int64_t count,
                                 const ir::Layout& layout) const;
  [[nodiscard]] std::string each_register(const ir::Value* value) const;
  [[nodiscard]] int barrier_id() const { return role->attrs.get<int>(ir::Attr::barrier_id); }
  [[nodiscard]] int role_threads() const { return role->attrs.get<int>(ir::Attr::threads); }

  // ---- The world

  /// The parameters that an operation's first operand may be a view of, by their names.
  [[nodiscard]] std::string array_name(const ir::Op& op) const;
  /// An expression for the `Site` of an operation that can fail.
  std::string site(const ir::Op& op) { return site(op, op.attrs.text(ir::Attr::text)); }
  std::string site(const ir::Op& op, std::string text);
  /// The scope for memory that other PEs may use.
  [[nodiscard]] std::string scope(ir::Scope asked = ir::Scope::device) const;
  /// The `Fabric` between the PEs.
  [[nodiscard]] std::string fabric() const;
  /// The `Team` that an operation names, or else the world as one.
  [[nodiscard]] std::string team(const ir::Op& op) const;
  /// For a multicast view, its `Multicast` and a dot; for any other array, nothing.
  [[nodiscard]] std::string through_multicast(const ir::Value* array) const;
  /// The condition under which a write to `array` may go ahead, or "true".
  [[nodiscard]] std::string may_write(const ir::Value* array) const;

  /// A barrier among the threads of the role.
  void sync_role();
  void region(const ir::Region& region);
  void include(std::string_view header) { headers.emplace(header); }
  void include_nvshmem(std::string_view header) {
    include(header);
    interface.calls_nvshmem = true;
  }

  const ir::Kernel& kernel;
  const Plan& plan;
  const passes::Alignment alignment;
  const IndexPatterns patterns;
  const passes::Origins origins;
  Code code;
  Interface interface;
  std::set<std::string> headers;
  const ir::Op* role = nullptr;
  /// The compiler would hoist the address arithmetic of one kind of block out of the CTA's loop,
  /// and spill it around another's accumulator. So in this role its inputs are made `opaque`.
  bool recomputes_addresses = false;
  /// While an access that may cross the network is printed, its `Link` and a dot; else nothing.
  std::string link;
  /// In an observed kernel, the operation that names the role's work since its last mark.
  const ir::Op* work = nullptr;
  /// The 32-bit words in which a loop's variable of narrow elements crosses the back edge.
  std::unordered_map<const ir::Value*, std::string> packed;

 private:
  struct Name {
    std::string text;
    bool uniform = false;
  };

  passes::Uses uses_;
  std::unordered_map<const ir::Value*, Name> names_;
  int variables_ = 0;
};

// Each prints `op` and returns true, if it is one of its file's operations.
bool emit_control(Emitter& out, const ir::Op& op);
bool emit_arithmetic(Emitter& out, const ir::Op& op);
bool emit_global_access(Emitter& out, const ir::Op& op);
bool emit_indexed_access(Emitter& out, const ir::Op& op);
bool emit_tma(Emitter& out, const ir::Op& op);
bool emit_shared_access(Emitter& out, const ir::Op& op);
bool emit_pipeline(Emitter& out, const ir::Op& op);
bool emit_product(Emitter& out, const ir::Op& op);
bool emit_communication(Emitter& out, const ir::Op& op);
bool emit_collective(Emitter& out, const ir::Op& op);
bool emit_output(Emitter& out, const ir::Op& op);

/// Whether `op` holds an assertion, or a check that the language makes for the user.
bool is_checked(const ir::Op& op);
/// Fails the launch where such a check of the language's has found `problem`.
void fail_check(Emitter& out, const ir::Op& op, const std::string& problem);

// Around an access that may cross the network.
void open_link(Emitter& out);
void close_link(Emitter& out);

/// For the weak load or store of a tile that may cross the network. Prints the way that it takes if
/// the peer is unmapped, and lets `print_mapped` print the other, on the array that it is given.
void route_tile(Emitter& out, const ir::Op& access, const std::string& registers,
                const std::function<void(const std::string& array)>& print_mapped);

// For an observed kernel: its marks and delays around a role, and around each operation.
void observe_start(Emitter& out, ir::Schedule schedule);
void observe_end(Emitter& out, ir::Schedule schedule);
void observe_before(Emitter& out, const ir::Op& op);
void observe_after(Emitter& out, const ir::Op& op);

// For a kernel that emulates a link: what it charges and awaits, around each operation and at the
// end of a role.
void emulate_link_before(Emitter& out, const ir::Op& op);
void emulate_link_after(Emitter& out, const ir::Op& op);
void emulate_link_at_end(Emitter& out, const ir::Op& role);

/// A move between registers and a buffer in shared memory.
struct SharedMove {
  bool stores;
  std::string registers;  // a pointer
  ir::Layout layout;      // over the buffer's elements
  const ir::Value* buffer;
  std::string step = "0";  // the XOR of further byte offsets, which lie within `step_bits`
  std::uint32_t step_bits = 0;
  int part = 0;
};
void emit_move(Emitter& out, const SharedMove& move);

}  // namespace tilewire::cuda
