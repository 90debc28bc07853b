#include "cuda/analysis/access_layouts.h"
#include "cuda/analysis/effects.h"
#include "cuda/analysis/element_bits.h"
#include "cuda/emit/access.h"

// Gathers, scatters and atomics.
namespace tilewire::cuda {
namespace {

using namespace ir;

std::string atomic_name(const Op& op) {
  const DType dtype = op.result()->type.dtype;
  const std::string name(choice(op, Attr::combine));
  switch (op.attrs.get<Combine>(Attr::combine)) {
    case Combine::set: return "exchange";
    case Combine::min:
    case Combine::max: return name + (is_signed_integer(dtype) ? "_signed" : "_unsigned");
    case Combine::add:
      return !is_float(dtype)         ? "add"
             : byte_width(dtype) == 2 ? "add_" + type_name(dtype)
                                      : "add_float";
    default: return "bit_" + name;
  }
}

class IndexedAccess {
 public:
  IndexedAccess(Emitter& out, const Op& op)
      : out_(out),
        code_(out.code),
        op_(op),
        array_(out.at(op.operands[0])),
        operand_(op.operands[op.operands[0]->type.rank + 2]),
        layout_(out.layout(mask_of(op))),
        run_(out.patterns.run_of(op)),
        address_(format("{}.address({})", array_, origin(out, op))),
        active_(out.at(mask_of(op))),
        bytes_(byte_width(op.operands[0]->type.dtype)) {
    if (!op.attrs.flag(Attr::unchecked))
      active_ = both(active_, format("{}.contains({})", array_, origin(out, op)));
    if (op.has(kWrites))
      active_ = both(both(Emitter::owns(layout_), out.may_write(op.operands[0])), active_);
    const bool used = !op.results.empty() && !out.users(op.result()).empty();
    if (moves_vectors(op, used, out.plan.target))
      vector_ = vector_registers(layout_, run_.bits, run_.vector);
    firsts_ = identity_map(static_cast<int>(layout_.registers.size())) - vector_;
    bytes_ <<= vector_.size();
    if (op.code == OpCode::atomic || op.code == OpCode::atomic_cas) out.include("atomic.cuh");
  }

  void run() {
    if (op_.code == OpCode::async_gather) return copy_to_shared();
    if (multicast_of(op_.operands[0]) != nullptr) return update_all_copies();
    if (!vector_.empty()) return op_.code == OpCode::gather ? gather_vectors() : write_vectors();
    if (op_.code != OpCode::scatter) return out_.define_each(op_.result(), read_element());
    code_.line("{} {};", out_.each_register(operand_), write_element());
  }

 private:
  [[nodiscard]] std::string atomic_call() const {
    if (op_.code == OpCode::atomic_cas) {
      return format("{}compare_and_swap<{}>({}, {}, {})", out_.link, ordering(out_, op_), address_,
                    out_.at(operand_), out_.at(op_.operands.back()));
    }
    if (!out_.link.empty() && atomic_name(op_) == "add" && !acquires(op_) &&
        out_.users(op_.result()).empty()) {
      return format("({}update<true, {}>({}, {}), 0)", out_.link, ordering(out_, op_), address_,
                    out_.at(operand_));
    }
    return format("{}atomic<Atomic::{}, {}>({}, {})", out_.link, atomic_name(op_),
                  ordering(out_, op_), address_, out_.at(operand_));
  }

  [[nodiscard]] std::string read_element() const {
    return format(
        "{} ? {} : {}", active_,
        op_.code == OpCode::gather ? format("{}load({})", out_.link, address_) : atomic_call(),
        out_.at(operand_));
  }

  [[nodiscard]] std::string write_element() const {
    return format("if ({}) {}", active_,
                  op_.code == OpCode::scatter
                      ? format("{}store({}, {})", out_.link, address_, out_.at(operand_))
                      : atomic_call());
  }

  void update_all_copies() {
    const std::string all = out_.through_multicast(op_.operands[0]);
    code_.line("{}fence();", all);
    code_.line("{} if ({}) {}update<{}, {}>({}, {});", out_.each_register(operand_), active_, all,
               reduction(op_), ordering(out_, op_), address_, out_.at(operand_));
    code_.line("{}fence();", all);
  }

  /// Opens a loop in which `r` is the first register of vector `i`.
  void open_vectors() {
    code_.open("{}", out_.loop("i", 1 << firsts_.size(), layout_));
    code_.line("const u32 r = {};", applied(firsts_, "i"));
  }

  void for_each_vector(const std::string& statement) {
    open_vectors();
    code_.line("{};", statement);
    code_.close();
  }

  [[nodiscard]] std::string each_element() const { return counting("j", 1 << vector_.size()); }
  [[nodiscard]] std::string element_register() const {
    return either(applied(firsts_, "i"), "|", applied(vector_, "j"));
  }

  /// Opens the branch for a thread whose every vector is aligned, and is active as a whole or not
  /// at all. One branch for all of them lets their loads be in flight together.
  void open_if_whole() {
    out_.include("indexed.cuh");
    code_.line("bool whole = true;");
    open_vectors();
    const std::string first = out_.at(op_.operands[1 + run_.axis]);
    if (!op_.attrs.flag(Attr::whole_vectors) && !op_.attrs.flag(Attr::unchecked)) {
      code_.line("whole &= starts_whole_vector<{}>({}, {}.shape[{}]);", 1 << vector_.size(), first,
                 array_, run_.axis);
    } else if (!run_.aligned) {
      code_.line("whole &= ({} & {}) == 0;", first, (1 << vector_.size()) - 1);
    }
    if (!run_.masked_as_one) {
      code_.line("{} whole &= {} == {};", each_element(), out_.at(mask_of(op_), element_register()),
                 out_.at(mask_of(op_)));
    }
    code_.close();
    code_.open("if (whole)");
  }

  [[nodiscard]] std::string packed(const std::string& registers) const {
    return format("pack<{}>({}, r)", join(vector_), registers);
  }

  void gather_vectors() {
    const std::string registers = out_.declare(op_.result());
    const std::string padding = out_.registers(operand_);
    code_.open("");
    code_.line("Bits<{}> vectors[{}] = {{}};", bytes_, 1 << firsts_.size());
    open_if_whole();
    for_each_vector(format("vectors[i] = {} ? {}load_global<{}>({}) : {}", active_, out_.link,
                           bytes_, address_, packed(padding)));
    code_.otherwise();
    code_.open("{} {}", out_.loop("i", 1 << firsts_.size(), layout_), each_element());
    code_.line("const u32 r = {};", element_register());
    code_.line("put_element(vectors[i], j, {});", read_element());
    code_.close();
    code_.close();
    for_each_vector(format("unpack<{}>({}, r, vectors[i])", join(vector_), registers));
    code_.close();
  }

  void write_vectors() {
    const std::string vector = packed(out_.registers(operand_));
    const std::string write = op_.code == OpCode::scatter
                                  ? out_.link + "store_global"
                                  : format("add_vector<{}, {}>", type_name(operand_->type),
                                           out_.scope(op_.attrs.get<Scope>(Attr::scope)));
    code_.open("");
    open_if_whole();
    for_each_vector(format("if ({}) {}({}, {})", active_, write, address_, vector));
    code_.otherwise();
    code_.line("{} {};", out_.each_register(operand_), write_element());
    code_.close();
    code_.close();
  }

  void copy_to_shared() {
    const LinearMap& offsets = operand_->type.offsets;
    out_.include("indexed.cuh");
    code_.open_if(Emitter::owns(layout_));
    code_.line("const u32 own = {};", applied(compose(offsets, layout_.threads), "thread"));
    open_vectors();
    code_.line("const bool active = {};", active_);
    code_.line("const u32 bytes = active ? {} : 0;",
               op_.attrs.flag(Attr::unchecked)
                   ? "16"
                   : format("bytes_inside<{}>({}, {}.shape[{}])", byte_width(operand_->type.dtype),
                            out_.at(op_.operands[1 + run_.axis]), array_, run_.axis));
    // What the thread's bits leave alone becomes part of the instruction.
    const std::uint32_t mixed = reach(compose(offsets, layout_.threads));
    code_.line("const u32 offset = {};", applied(compose(offsets, layout_.registers), "r"));
    code_.line(
        "copy_async({0} + (own ^ (offset & {1})) + (offset & ~{1}), active ? {2} : {3}.data, "
        "bytes);",
        out_.at(operand_), mixed, address_, array_);
    code_.close();
    code_.close();
  }

  Emitter& out_;
  Code& code_;
  const Op& op_;
  std::string array_;
  const Value* operand_;  // after the mask: the padding, the values or the buffer
  Layout layout_;
  Run run_;
  std::string address_;  // both for register `r`
  std::string active_;
  int bytes_;         // of a vector
  LinearMap vector_;  // the register bits within a vector
  LinearMap firsts_;  // and those that choose one
};

}  // namespace

bool emit_indexed_access(Emitter& out, const Op& op) {
  if (!is_indexed(op)) return false;
  IndexedAccess(out, op).run();
  return true;
}

}  // namespace tilewire::cuda
