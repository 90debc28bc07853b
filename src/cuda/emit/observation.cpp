#include <algorithm>

#include "cuda/analysis/effects.h"
#include "cuda/emit/emitter.h"

// The marks of the timeline, and the places for random delays. They are printed beside the lowered
// operations and are none themselves, so that an observed kernel has the plan of the plain one.
namespace tilewire::cuda {
namespace {

using namespace ir;
using trace::Activity;

/// Absent for an operation that belongs to the work around it. A channel's copies do, even from a
/// peer: they land long after they are issued.
std::optional<Activity> activity_of(const Emitter& out, const Op& op) {
  if (op.has(kWaits)) return Activity::wait;
  if (op.code == OpCode::signal) return Activity::signal;
  if (!touches_array(op) || fills_channel(op) || !out.origins.of(op.operands[0]).remote) {
    return std::nullopt;
  }
  return op.has(kWrites) ? Activity::put : Activity::get;
}

bool holds_spans(const Emitter& out, const Op& control) {
  bool found = false;
  for (const auto& region : control.regions) {
    walk(*region, [&](const Op& op) { found = found || activity_of(out, op).has_value(); });
  }
  return found;
}

/// Whether `op` ends the loop in which a persistent CTA takes its blocks.
bool ends_block(const Op& op) {
  return op.has(kTerminator) && std::ranges::any_of(op.parent->ops, [](const auto& sibling) {
           return sibling->code == OpCode::enter_block || sibling->code == OpCode::next_transfer;
         });
}

/// `details` are the event's address, value and what was seen, each with a comma before it.
void mark(Emitter& out, std::optional<trace::Source> source, const std::string& details = "") {
  out.code.line("if (thread == 0) observer.mark({}{});", out.interface.marks.size(), details);
  out.interface.marks.push_back({std::move(source), out.role->attrs.get<Role>(Attr::role)});
}

void delay(Emitter& out) {
  out.code.line("if (thread == 0) observer.delay({});", out.interface.marks.size());
}

void begin_block(Emitter& out) {
  out.work = nullptr;
  delay(out);
  mark(out, std::nullopt);
}

void end_work(Emitter& out) {
  const Op* work = std::exchange(out.work, nullptr);
  if (work == nullptr) return;
  const OpCode code = is_product(*work) ? OpCode::mma : work->code;
  mark(out, trace::Source::of(Activity::compute, out.kernel.name, code, {}, "", work->location));
}

std::string details_of(const Emitter& out, const Op& op) {
  if (!touches_array(op)) return "";
  const std::string array = out.at(op.operands[0]);
  if (op.code != OpCode::signal && !awaits_flag(op)) return format(", {}.data", array);
  const std::string value = out.at(op.operands.back());
  if (op.code == OpCode::wait_any) {
    return format(", {0}.address({1}), {2}, {2}", array, out.at(op.result()), value);
  }
  return format(", {}.address({}), {}{}", array,
                out.list({op.operands.begin() + 1, op.operands.end() - 1}), value,
                op.code == OpCode::wait ? ", " + out.at(op.result()) : "");
}

}  // namespace

void observe_start(Emitter& out, Schedule schedule) {
  // A CTA that runs one block would leave most of a batch unused.
  const bool is_direct = schedule == Schedule::direct;
  out.include("observer.cuh");
  out.code.line("Observer<{}> observer(observation, grid, blocks);", is_direct ? 2 : 16);
  if (is_direct) begin_block(out);
}

void observe_end(Emitter& out, Schedule schedule) {
  if (schedule == Schedule::direct) end_work(out);
}

void observe_before(Emitter& out, const Op& op) {
  const bool is_span = activity_of(out, op).has_value();
  if (is_span || op.code == OpCode::arrive) delay(out);
  // Work ends at the edges of a branch or a loop that holds spans, or it would count towards
  // whichever span ran next.
  const Op& control = op.has(kTerminator) ? *op.parent->parent : op;
  const bool is_edge = holds_spans(out, control);
  if (is_span || is_edge || ends_block(op)) return end_work(out);
  if (is_product(op) || (touches_array(op) && (out.work == nullptr || !is_product(*out.work)))) {
    out.work = &op;
  }
}

void observe_after(Emitter& out, const Op& op) {
  if (op.code == OpCode::enter_block || op.code == OpCode::next_transfer) return begin_block(out);
  const std::optional<Activity> activity = activity_of(out, op);
  if (!activity) return;
  mark(out,
       trace::Source::of(*activity, out.kernel.name, op.code, op.attrs,
                         touches_array(op) ? out.array_name(op) : "", op.location),
       details_of(out, op));
}

}  // namespace tilewire::cuda
