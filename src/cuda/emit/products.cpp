#include "ir/products.h"

#include "cuda/analysis/access_layouts.h"
#include "cuda/analysis/element_bits.h"
#include "cuda/analysis/product_layouts.h"
#include "cuda/emit/emitter.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

std::string inputs(const Op& op) {
  const auto name = [&](std::size_t side) {
    const DType dtype = op.operands[side]->type.dtype;
    return "Input::" + (dtype == DType::int8 ? "s8" : type_name(dtype));
  };
  return name(0) + ", " + name(1);
}

/// The instructions along K.
std::int64_t steps_of(const Op& op) {
  return (std::int64_t{1} << std::min(Operand(op, 0).depth.size(), Operand(op, 1).depth.size())) /
         step_depth(op);
}

/// Which of an operand's own steps the product's step `k` takes.
std::string step_in(const Op& op, const Operand& operand) {
  const bool is_deeper = std::int64_t{1} << operand.depth.size() > steps_of(op) * step_depth(op);
  const std::int64_t first = is_deeper ? op.attrs.get(Attr::part) * steps_of(op) : 0;
  return first == 0 ? "k" : format("(k + {})", first);
}

/// Declares the 32-bit words that hold a thread's part of an operand, and returns their name.
std::string words_of(Emitter& out, const std::string& registers, int count, int element_bytes) {
  const int per_word = 4 / element_bytes;
  std::string words = out.fresh("words");
  out.code.line("u32 {}[{}];", words, count / per_word);
  out.code.line("{} {}[i] = pack<{}>({}, i * {}).words[0];", counting("i", count / per_word), words,
                join(identity_map(log2_of(per_word))), registers, per_word);
  return words;
}

/// Each step loads a fragment of both operands, and multiplies them into every accumulator.
void fragment_product(Emitter& out, const Op& op) {
  const bool scalar = op.code == OpCode::scalar_mma;
  const Layout acc = out.layout(op.result());
  const int depth = step_depth(op);
  const std::int64_t steps = steps_of(op);
  const LinearMap instructions = entries(acc.registers, scalar ? 0 : 2);
  out.take_over(op, 2);

  Code& code = out.code;
  const bool saturates = scalar && !is_float(op.result()->type.dtype);
  const std::string run = saturates ? out.fresh("run") : "";
  if (saturates) code.line("i32 {}[{}] = {{}};", run, acc.register_count());
  constexpr std::int64_t kMostUnrolled = 512;  // instructions
  code.open("{}",
            counting("k", steps, steps << instructions.size() <= kMostUnrolled && steps <= 32));
  std::vector<std::string> factors;
  for (const std::size_t side : {0, 1}) {
    const Value* buffer = op.operands[side];
    const Operand operand(op, side);
    const Layout fragment = fragment_layout(op, side, acc);
    const LinearMap step = compose(buffer->type.offsets, entries(operand.depth, log2_of(depth)));
    const std::string name = out.fresh(side == 0 ? "left" : "right");
    code.line("{} {}[{}];", type_name(buffer->type.dtype), name, fragment.register_count());
    emit_move(out,
              {false, name, fragment, buffer, applied(step, step_in(op, operand)), reach(step)});
    const std::string index =
        applied(holders(fragment, compose(operand.from_acc, instructions)), "r");
    if (scalar) {
      factors.push_back(format("convert<{}>({}[{}])", type_name(op.result()->type), name, index));
    } else {
      factors.push_back(format(
          "{} + {} / {}", words_of(out, name, fragment.register_count(), operand.element_bytes),
          index, 4 / operand.element_bytes));
    }
  }
  const std::string each = out.loop("r", 1 << instructions.size(), acc);
  const std::string sum = out.at(op.result());
  if (!scalar) {
    code.line("{} mma_sync<{}>(&{}, {});", each, inputs(op), out.at(op.result(), "4 * r"),
              join(factors));
  } else if (!saturates) {
    code.line("{} {} = op::fma({}, {});", each, sum, join(factors), sum);
  } else {
    const std::int64_t length = std::min(steps, kSaturationDepth);
    code.line("{} {}[r] += op::mul({});", each, run, join(factors));
    code.open_if(format("k % {} == {}", length, length - 1));
    code.line("{} {} = op::add_saturating({}, {}[r]);", each, sum, sum, run);
    code.line("{} {}[r] = 0;", each, run);
    code.close();
  }
  code.close();
}

void pin(Emitter& out, const Value* acc) {
  out.code.line("{} pin({});", out.each_register(acc), out.at(acc));
}

void warpgroup_product(Emitter& out, const Op& op) {
  constexpr int kWarpgroupBits = 7;
  const Layout acc = out.layout(op.result());
  const int width = instruction_width(op, acc);
  const LinearMap instructions = entries(acc.registers, log2_of(width / 2));
  const int depth_bits = log2_of(step_depth(op));
  // The first step can overwrite the accumulator, which saves clearing it.
  const bool from_zero = is_zero(op.operands[2]);
  if (from_zero) out.declare(op.result());
  if (!from_zero) out.take_over(op, 2);

  Code& code = out.code;
  std::vector<std::string> operands;
  std::array<bool, 2> transposed{};
  for (const std::size_t side : {0, 1}) {
    const Value* value = op.operands[side];
    const Operand operand(op, side);
    if (value->type.is_tile()) {
      const Layout layout = out.layout(value);
      const int per_word = 4 / operand.element_bytes;
      const std::string words =
          words_of(out, out.registers(value), layout.register_count(), operand.element_bytes);
      code.line("{} pin({}[i]);", counting("i", layout.register_count() / per_word), words);
      operands.push_back(
          format("static_cast<const u32*>({} + 4 * {} + {} / {})", words, step_in(op, operand),
                 applied(holders(layout, compose(operand.from_acc, instructions)), "i"), per_word));
      continue;
    }
    const LinearMap offsets = compose(value->type.offsets, operand.from_acc);
    const auto descriptor = describe(operand, value->type.offsets, side == 0 ? 64 : width);
    if (!descriptor)
      throw Error(ErrorKind::internal, "WGMMA cannot read this operand's layout", op.location);
    const LinearMap warpgroups =
        LinearMap(kWarpgroupBits) + compose(offsets, entries(acc.threads, kWarpgroupBits));
    const std::string start = out.fresh("descriptor");
    code.line("const u32 {} = {:#x}U | ({} & 0x3ffff) >> 4;", start,
              static_cast<std::uint32_t>(descriptor->bits),
              either(out.at(value), "+", applied(warpgroups, "warp_start")));
    const LinearMap steps = compose(value->type.offsets, entries(operand.depth, depth_bits));
    const std::string offset = either(applied(compose(offsets, instructions), "i"), "+",
                                      applied(steps, step_in(op, operand)));
    operands.push_back(
        format("{:#x}ULL << 32 | ({} + {} / 16)", descriptor->bits >> 32, start, offset));
    transposed.at(side) = descriptor->transposed;
  }

  if (!from_zero) pin(out, op.result());
  code.line("wgmma_fence();");
  code.open("{} {}", counting("k", steps_of(op)), counting("i", 1 << instructions.size()));
  const auto instruction = [&](bool adds) {
    return format("wgmma<{}, {}, {}, {}>(&{}, {});", width, inputs(op), join(transposed), adds,
                  out.at(op.result(), format("{} * i", width / 2)), join(operands));
  };
  if (from_zero) code.line("if (k == 0) {}", instruction(false));
  code.line("{}{}", from_zero ? "else " : "", instruction(true));
  code.close();
  code.line("wgmma_commit();");
}

}  // namespace

bool emit_product(Emitter& out, const Op& op) {
  switch (op.code) {
    case OpCode::scalar_mma: fragment_product(out, op); return true;
    case OpCode::warp_mma: fragment_product(out, op); break;
    case OpCode::wgmma: warpgroup_product(out, op); break;
    case OpCode::wgmma_wait:
      out.code.line("wgmma_wait<{}>();", op.attrs.get(Attr::pending));
      for (std::size_t i = 0; i < op.results.size(); ++i) {
        out.share(op.result(i), op.operands[i]);
        pin(out, op.result(i));
      }
      break;
    default: return false;
  }
  out.include("ptx/mma.cuh");
  return true;
}

}  // namespace tilewire::cuda
