#include <algorithm>

#include "cuda/analysis/element_bits.h"
#include "cuda/analysis/shared_layouts.h"
#include "cuda/emit/emitter.h"

// Moves between registers and shared memory, in the widest instruction that the two layouts allow.
namespace tilewire::cuda {
namespace {

using namespace ir;

/// How one instruction cuts a layout.
struct Instruction {
  LinearMap registers;   // that it moves
  LinearMap addresses;   // the byte offset that each thread bit adds
  std::string matrices;  // for ldmatrix and stmatrix, whether they transpose
};

class Mover {
 public:
  Mover(Emitter& out, const SharedMove& move)
      : out_(out),
        move_(move),
        element_(byte_width(move.buffer->type.dtype)),
        registers_(compose(move.buffer->type.offsets, move.layout.registers)),
        threads_(compose(move.buffer->type.offsets, move.layout.threads)) {
    const Op* source = move.buffer->op;
    if (source->attrs.flag(Attr::bytes) &&
        source->attrs.get(Attr::bytes) < tile_bytes(move.buffer->type)) {
      part_bytes_ = source->attrs.get<std::uint32_t>(Attr::bytes);
    }
  }

  void run() {
    Instruction instruction{contiguous(16), threads_, ""};
    const bool has_matrices = !move_.stores || out_.plan.target.chip().stmatrix;
    if (has_matrices && element_ << instruction.registers.size() < 16)
      instruction = matrices().value_or(instruction);
    print(instruction);
  }

 private:
  /// The register bits that make up the longest aligned vector of at most `bytes`.
  [[nodiscard]] LinearMap contiguous(std::uint32_t bytes) const {
    LinearMap vector;
    for (std::uint32_t offset = element_; offset < bytes; offset *= 2) {
      const auto holder = std::ranges::find(registers_, offset);
      const std::uint32_t others =
          reach(registers_ - LinearMap{offset}) | reach(threads_) | move_.step_bits;
      if (holder == registers_.end() || (others & offset) != 0) break;
      vector.push_back(1U << (holder - registers_.begin()));
    }
    return vector;
  }

  /// Four 8x8 matrices, whose rows are 16 contiguous bytes and may lie anywhere.
  [[nodiscard]] std::optional<Instruction> matrices() const {
    const bool lanes_differ = (move_.layout.copy_bits() & (kWarp - 1)) == 0;
    if (element_ > 4 || threads_.size() < Layout::kLaneBits || (move_.stores && !lanes_differ))
      return std::nullopt;
    // A transposed matrix has 16-bit units, and each word holds them from two rows.
    const LinearMap all = identity_map(static_cast<int>(registers_.size()));
    const LinearMap unit = contiguous(2);
    const LinearMap row = entries(all - unit, 0, 1);
    const bool transposed =
        element_ << unit.size() == 2 && entries(threads_, 2, 5) == LinearMap{2, 4, 8};
    const LinearMap word = transposed ? unit + row : contiguous(4);
    if (!transposed && (element_ << word.size() != 4 || entries(threads_, 0, 2) != LinearMap{4, 8}))
      return std::nullopt;
    const LinearMap others = all - word;
    if (others.size() < 2) return std::nullopt;
    const LinearMap rows =
        transposed ? compose(registers_, row) + entries(threads_, 0, 2) : entries(threads_, 2, 5);
    const LinearMap four = entries(others, 0, 2);
    const LinearMap addresses =
        rows + compose(registers_, four) + entries(threads_, Layout::kLaneBits);
    const bool aligned =
        ((reach(addresses) | reach(compose(registers_, others)) | move_.step_bits) & 15U) == 0;
    const bool one_part =
        part_bytes_ == 0 || reach(entries(addresses, 0, Layout::kLaneBits)) < part_bytes_;
    if (!aligned || !one_part) return std::nullopt;
    return Instruction{word + four, addresses, transposed ? "true" : "false"};
  }

  void print(const Instruction& instruction) {
    const LinearMap firsts =
        identity_map(static_cast<int>(registers_.size())) - instruction.registers;
    // Offsets that share no bit with the thread's can be added, and so become immediates.
    const std::uint32_t clashing = reach(instruction.addresses);
    const std::uint32_t within =
        (part_bytes_ == 0 ? tile_bytes(move_.buffer->type) : part_bytes_) - 1;
    const std::string address =
        format("{} + ((own ^ offset) & {:#x}) + (offset & {:#x})", out_.at(move_.buffer),
               clashing & within, ~clashing & within);
    const std::string vector =
        format("<{}>({}, {}", join(instruction.registers), move_.registers, applied(firsts, "i"));
    const bool matrices = !instruction.matrices.empty();
    std::string statement;
    if (move_.stores) {
      statement = format("{}({}, pack{}))",
                         matrices ? "store_matrices<" + instruction.matrices + ">" : "store_shared",
                         address, vector);
    } else {
      statement = format("unpack{}, load_{}<{}>({}))", vector, matrices ? "matrices" : "shared",
                         matrices ? instruction.matrices
                                  : std::to_string(element_ << instruction.registers.size()),
                         address);
    }
    if (part_bytes_ != 0) {
      statement = format("if (((own & {:#x}) ^ offset) / {} == {}) {}", clashing & ~within,
                         part_bytes_, move_.part, statement);
    }

    Code& code = out_.code;
    code.open_if(move_.stores ? Emitter::owns(move_.layout) : "true");
    code.line("const u32 own = {};", applied(instruction.addresses, "thread"));
    code.open("{}", out_.loop("i", 1 << firsts.size(), move_.layout));
    code.line("const u32 offset = {};",
              either(applied(compose(registers_, firsts), "i"), "^", move_.step));
    code.line("{};", statement);
    code.close();
    code.close();
  }

  Emitter& out_;
  const SharedMove& move_;
  std::uint32_t element_;
  LinearMap registers_;  // both as byte offsets
  LinearMap threads_;
  std::uint32_t part_bytes_ = 0;  // zero if the buffer holds the whole tile
};

}  // namespace

void emit_move(Emitter& out, const SharedMove& move) { Mover(out, move).run(); }

bool emit_shared_access(Emitter& out, const Op& op) {
  const int part = op.attrs.get<int>(Attr::part);
  switch (op.code) {
    case OpCode::shared_alloc:
      out.define(op.result(), format("shared_base() + {}", op.attrs.get(Attr::offset)));
      break;
    case OpCode::shared_view: out.share(op.result(), op.operands[0]); break;
    case OpCode::shared_store:
      emit_move(out, {.stores = true,
                      .registers = out.registers(op.operands[1]),
                      .layout = out.layout(op.operands[1]),
                      .buffer = op.operands[0],
                      .part = part});
      break;
    case OpCode::shared_load:
      if (part > 0) out.share(op.result(), op.operands[1]);
      emit_move(out, {.stores = false,
                      .registers = part > 0 ? out.registers(op.result()) : out.declare(op.result()),
                      .layout = out.layout(op.result()),
                      .buffer = op.operands[0],
                      .part = part});
      break;
    default: return false;
  }
  return true;
}

}  // namespace tilewire::cuda
