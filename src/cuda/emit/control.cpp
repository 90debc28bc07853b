#include <algorithm>

#include "cuda/analysis/effects.h"
#include "cuda/analysis/element_bits.h"
#include "cuda/emit/emitter.h"

// Branches, loops and the grid.
namespace tilewire::cuda {
namespace {

using namespace ir;

/// Moves a counted loop's variable into its words, or out of them, if it has any.
void repack(Emitter& out, const Value* variable, bool into_words) {
  if (!out.packed.contains(variable)) return;
  const int per_word = 4 / byte_width(variable->type.dtype);
  const std::string each = counting("i", out.layout(variable).register_count() / per_word);
  const std::string elements = format("<{}>({}, {} * i", join(identity_map(log2_of(per_word))),
                                      out.registers(variable), per_word);
  const std::string& words = out.packed.at(variable);
  if (into_words) return out.code.line("{} {}[i] = pack{});", each, words, elements);
  out.code.line("{} unpack{}, {}[i]);", each, elements, words);
}

/// Whether a counted loop's variable crosses the back edge in 32-bit words. The compiler would give
/// each narrow element a register: it would pack a WGMMA's operand anew in every iteration, and
/// wait for a prefetched tile in order to unpack it.
bool is_kept_packed(Emitter& out, const Op& loop, std::size_t i) {
  const Value* variable = loop.region().argument(i + 1);
  const int bytes = byte_width(variable->type.dtype);
  if (!variable->type.layout || bytes >= 4 || out.layout(variable).register_count() * bytes < 4)
    return false;
  const Op& end = loop.region().terminator();
  const Op* source = end.code == OpCode::continue_ ? end.operands[i]->op : nullptr;
  return (source != nullptr && source->has(kReads)) ||
         std::ranges::any_of(out.users(variable), [&](const Op* user) {
           return is_product(*user) && user->operands[0] == variable;
         });
}

/// Assigns a terminator's operands, all at once, to the variables of its target.
void hand_over(Emitter& out, const Op& terminator) {
  const Op& target = *target_of(terminator);
  const bool to_arguments = target.code == OpCode::loop && terminator.code == OpCode::continue_;
  const auto& variables = to_arguments ? target.region().arguments : target.results;
  std::vector<Value> saved(variables.size());
  std::vector<const Value*> sources(terminator.operands.begin(), terminator.operands.end());
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const auto earlier = variables.begin() + static_cast<std::ptrdiff_t>(i);
    const auto is_source = [&](const auto& variable) {
      return out.at(variable.get()) == out.at(sources[i]);
    };
    if (std::none_of(variables.begin(), earlier, is_source)) continue;
    saved[i].type = sources[i]->type;
    out.declare(&saved[i]);
    out.assign(&saved[i], sources[i]);
    sources[i] = &saved[i];
  }
  for (std::size_t i = 0; i < sources.size(); ++i) out.assign(variables[i].get(), sources[i]);
  for (const auto& variable : variables) repack(out, variable.get(), true);
}

void branch(Emitter& out, const Op& op) {
  for (const auto& result : op.results) out.declare(result.get());
  out.code.open("if ({})", out.at(op.operands[0]));
  out.region(op.region(0));
  const Op& end = op.region(1).terminator();
  if (op.region(1).ops.size() > 1 || end.code != OpCode::yield || !end.operands.empty()) {
    out.code.otherwise();
    out.region(op.region(1));
  }
  out.code.close();
}

void start_variable(Emitter& out, const Value* variable, const Value* initial) {
  out.declare(variable);
  out.assign(variable, initial);
  // NVVM can take a sum that starts as zeros for integers. It would then move its registers while a
  // WGMMA writes them, for which ptxas adds a wait.
  const bool is_sum = std::ranges::any_of(out.users(variable), [&](const Op* user) {
    return is_async_product(*user) && user->operands[2] == variable;
  });
  if (is_sum) out.code.line("{} pin({});", out.each_register(variable), out.at(variable));
}

void counted_loop(Emitter& out, const Op& op) {
  const Region& body = op.region();
  for (std::size_t i = 0; i < op.results.size(); ++i) {
    start_variable(out, body.argument(i + 1), op.operands[i + 3]);
    out.share(op.result(i), body.argument(i + 1));
    if (!is_kept_packed(out, op, i)) continue;
    const std::string& words = out.packed[op.result(i)] = out.fresh("words");
    out.code.line(
        "Bits<4> {}[{}];", words,
        out.layout(op.result(i)).register_count() * byte_width(op.result(i)->type.dtype) / 4);
    repack(out, op.result(i), true);
  }
  const Value* counter = body.argument(0);
  out.alias(counter, out.fresh(counter->name));
  const std::string name = out.at(counter);
  const std::string stop = out.at(op.operands[1]);
  const std::string step = out.at(op.operands[2]);
  // Unrolling would only repeat the waits of a pipeline, or spend a transfer warp's few registers.
  const auto role = out.role->attrs.get<Role>(Attr::role);
  const bool rolled = contains(body, OpCode::producer_acquire) ||
                      contains(body, OpCode::consumer_wait) || role == Role::dma ||
                      role == Role::sender;
  const std::string head = format("{}for ({} {} = {}", rolled ? "ROLLED " : "",
                                  type_name(counter->type), name, out.at(op.operands[0]));
  if (step != "1") out.include("range.cuh");
  if (step == "1") {
    out.code.open("{0}; {1} < {2}; ++{1})", head, name, stop);
  } else if (passes::counts_upward(op)) {
    out.code.open("{0}; {1} < {2}; {1} = count_up({1}, {2}, {3}))", head, name, stop, step);
  } else {
    out.code.open_if(format("{} == 0 && {} != {}", step, out.at(op.operands[0]), stop));
    fail_check(out, op, "the step of a range is zero");
    out.code.close();
    out.code.open("{0}; in_range({1}, {2}, {3}); {1} = count_on({1}, {2}, {3}))", head, name, stop,
                  step);
  }
  for (const auto& variable : op.results) repack(out, variable.get(), false);
  out.region(body);
  out.code.close();
  for (const auto& variable : op.results) repack(out, variable.get(), false);
}

void endless_loop(Emitter& out, const Op& op) {
  for (const auto& result : op.results) out.declare(result.get());
  for (std::size_t i = 0; i < op.operands.size(); ++i) {
    start_variable(out, op.region().argument(i), op.operands[i]);
  }
  out.code.open("for (;;)");
  out.region(op.region());
  out.code.close();
}

void next_block(Emitter& out, const Op& op) {
  if (op.attrs.get<Schedule>(Attr::schedule) == Schedule::static_persistent)
    return out.define(op.result(), "blocks.next_static()");
  if (op.attrs.flag(Attr::any_order))
    return out.define(op.result(), "thread == 0 ? blocks.next_balanced() : 0");
  // Every CTA must have read the epochs before the last one counts them on.
  out.define(op.result(), format("thread == 0 ? blocks.next_in_order<{}>(finish_launch) : 0",
                                 contains(*out.kernel.body, OpCode::epoch)));
}

}  // namespace

bool emit_control(Emitter& out, const Op& op) {
  const auto axis = op.attrs.get(Attr::axis);
  switch (op.code) {
    case OpCode::if_: branch(out, op); break;
    case OpCode::for_: counted_loop(out, op); break;
    case OpCode::loop: endless_loop(out, op); break;
    case OpCode::yield:
      if (target_of(op)->has(kControl)) hand_over(out, op);
      break;
    case OpCode::continue_:
      hand_over(out, op);
      if (op.parent->parent != target_of(op)) out.code.line("continue;");
      break;
    case OpCode::break_:
      hand_over(out, op);
      out.code.line("break;");
      break;
    case OpCode::block_id: out.define(op.result(), format("blocks.id[{}]", axis)); break;
    case OpCode::grid_size: out.alias(op.result(), format("grid.size[{}]", axis)); break;
    case OpCode::next_block: next_block(out, op); break;
    case OpCode::next_transfer:
      out.define(op.result(),
                 format("thread == 0 ? blocks.next_transfer({}) : 0", out.at(op.operands[0])));
      break;
    case OpCode::enter_block:
      out.code.line("blocks.enter({});", out.at(op.operands[0]));
      if (out.recomputes_addresses)
        out.code.line("const u32 thread = opaque(thread_index()) % {};", out.role_threads());
      break;
    case OpCode::barrier: out.sync_role(); break;
    case OpCode::await_previous_grid:
    case OpCode::launch_next_grid: out.code.line("{}();", info(op.code).name); break;
    default: return false;
  }
  return true;
}

}  // namespace tilewire::cuda
