#include <algorithm>

#include "cuda/analysis/access_layouts.h"
#include "cuda/analysis/element_bits.h"
#include "cuda/emit/emitter.h"

// The operations that stay in a warp's registers.
namespace tilewire::cuda {
namespace {

using namespace ir;

/// The attributes as template arguments, after `first`; nothing if there are none of either.
std::string template_arguments(const Op& op, std::vector<std::string> first = {}) {
  for (const Attr attr :
       op.attrs.entries().empty() ? std::vector<Attr>{} : info(op.code).attributes) {
    first.push_back(attr == Attr::rounding ? format("Round::{}", choice(op, attr))
                                           : format("{}", op.attrs.flag(attr)));
  }
  return first.empty() ? "" : "<" + join(first) + ">";
}

std::string elementwise(const Emitter& out, const Op& op) {
  std::string operands = out.list(op.operands);
  const std::string result = type_name(op.result()->type);
  switch (op.code) {
    case OpCode::select:
      return format("{} ? {} : {}", out.at(op.operands[0]), out.at(op.operands[1]),
                    out.at(op.operands[2]));
    case OpCode::convert:
      return format("convert{}({})", template_arguments(op, {result}), operands);
    case OpCode::bitcast: return format("bit_cast<{}>({})", result, operands);
    case OpCode::assume: return operands;
    case OpCode::compare: return format("op::{}({})", choice(op, Attr::compare), operands);
    case OpCode::bit_not:
    case OpCode::bit_and:
    case OpCode::bit_or:
    case OpCode::bit_xor: return format("op::bit_{}({})", info(op.code).name, operands);
    default: return format("op::{}{}({})", info(op.code).name, template_arguments(op), operands);
  }
}

void emit_elementwise(Emitter& out, const Op& op) {
  const Value* result = op.result();
  if (std::ranges::all_of(op.operands, [&](const Value* value) { return out.is_uniform(value); })) {
    return out.define(result, elementwise(out, op));
  }
  const Layout layout = out.layout(result);
  if (op.code != OpCode::convert || layout.registers.empty() ||
      byte_width(result->type.dtype) > 2) {
    return out.define_each(result, elementwise(out, op));
  }
  out.declare(result);
  out.code.line("{} convert_pair{}({}, {}, {}, {});",
                out.loop("r", layout.register_count() / 2, layout),
                template_arguments(op, {type_name(result->type)}), out.at(result, "2 * r"),
                out.at(result, "2 * r + 1"), out.at(op.operands[0], "2 * r"),
                out.at(op.operands[0], "2 * r + 1"));
}

/// An operation whose every element is one that the same thread already holds.
void relabel(Emitter& out, const Op& op) {
  const Value* source = op.operands[0];
  if (out.is_uniform(source)) return out.define(op.result(), out.at(source));
  const LinearMap from =
      holders(out.layout(source), compose(source_map(op), out.layout(op.result()).registers));
  out.define_each(op.result(), out.at(source, applied(from, "r")));
}

std::string field(std::size_t operand) {
  std::string path;
  for (std::size_t i = 0; i < operand; ++i) path += ".rest";
  return path + ".first";
}

std::string item(const Emitter& out, const Values& values, std::string_view index) {
  return "{" + join(values, ", {", [&](const Value* value) { return out.at(value, index); }) +
         std::string(values.size(), '}');
}

bool commutes(const Region& combiner) {
  const Op& op = *combiner.ops.front();
  const bool symmetric = op.code == OpCode::add || op.code == OpCode::mul ||
                         op.code == OpCode::min || op.code == OpCode::max ||
                         op.code == OpCode::bit_or;
  return symmetric && combiner.ops.size() == 2 && combiner.arguments.size() == 2 &&
         std::ranges::is_permutation(op.operands,
                                     Values{combiner.argument(0), combiner.argument(1)}) &&
         combiner.terminator().operands[0] == op.result();
}

void emit_combiner(Emitter& out, const Op& op) {
  const std::size_t count = op.operands.size();
  out.code.line("using Group = Item<{}>;",
                join(op.operands, ", ", [](const Value* value) { return type_name(value->type); }));
  out.code.open("const auto combine = [&](Group left, Group right) -> Group");
  for (std::size_t i = 0; i < 2 * count; ++i)
    out.alias(op.region().argument(i), (i < count ? "left" : "right") + field(i % count));
  out.region(op.region());
  out.code.line("return {};", item(out, op.region().terminator().operands, "0"));
  out.code.close(";");
  out.code.locate(op.location);
}

/// A reduction or a scan. Each of a thread's rows along the axis is gathered into `items`.
void combine_along(Emitter& out, const Op& op) {
  const Layout layout = out.layout(op.operands[0]);
  const LinearMap lanes = entries(layout.threads, 0, Layout::kLaneBits);
  LinearMap along;
  LinearMap steps;
  for (const std::uint32_t bit : identity_map(log2_of(op.operands[0]->type.size()))) {
    if ((bit & combined_bits(op)) == 0) continue;
    steps.push_back(preimage(lanes, bit).value_or(0));
    if (steps.back() == 0) along = along + holders(layout, {bit});
  }
  const LinearMap across = identity_map(static_cast<int>(layout.registers.size())) - along;
  const std::string index = either(applied(across, "row"), "|", applied(along, "i"));
  const std::string each_item = out.loop("i", 1 << along.size(), layout);

  for (const auto& result : op.results) out.declare(result.get());
  out.code.open("");
  emit_combiner(out, op);
  out.code.open("{}", out.loop("row", 1 << across.size(), layout));
  out.code.line("Group items[{}];", 1 << along.size());
  out.code.line("{} items[i] = {};", each_item, item(out, op.operands, index));
  if (op.code == OpCode::reduce) {
    out.code.line("const Group total = reduce<{}, {}>(items, combine);", reach(steps),
                  commutes(op.region()));
  } else {
    out.code.line("scan<{}{}{}>(items, combine);", op.attrs.flag(Attr::reverse),
                  steps.empty() ? "" : ", ", join(steps));
  }
  for (std::size_t i = 0; i < op.results.size(); ++i) {
    if (op.code == OpCode::reduce) {
      out.code.line("{} = total{};", out.at(op.result(i), "row"), field(i));
    } else {
      out.code.line("{} {} = items[i]{};", each_item, out.at(op.result(i), index), field(i));
    }
  }
  out.code.close();
  out.code.close();
}

}  // namespace

bool emit_arithmetic(Emitter& out, const Op& op) {
  if (op.has(kElementwise)) {
    emit_elementwise(out, op);
    return true;
  }
  switch (op.code) {
    case OpCode::constant: out.alias(op.result(), literal(op)); break;
    case OpCode::undefined: out.define(op.result(), "{}"); break;
    case OpCode::iota:
      if (needs_layout(op.result()->type)) {
        out.define_each(op.result(),
                        format("static_cast<i32>({})", Emitter::element(out.layout(op.result()))));
      } else {
        out.alias(op.result(), "0");
      }
      break;
    case OpCode::reshape:
    case OpCode::broadcast:
    case OpCode::permute:
    case OpCode::convert_layout: relabel(out, op); break;
    case OpCode::reduce:
    case OpCode::scan: combine_along(out, op); break;
    default: return false;
  }
  return true;
}

}  // namespace tilewire::cuda
