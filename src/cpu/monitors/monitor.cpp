#include "cpu/monitors/monitor.h"

#include "cpu/steps/steps.h"
#include "cpu/world_state.h"
#include "support/for_width.h"

namespace tilewire::cpu {
namespace {

using ir::OpCode;

Instruction marker(OpCode code, const Location& location, Outcome outcome) {
  return {.step = constant_step(outcome),
          .location = location,
          .site = std::make_shared<Site>(Site{code, location})};
}

/// A site may have ended up on a bare loop.
Step step_of(const Instruction& instruction) {
  if (instruction.loop == nullptr) return instruction.step;
  return [loop = instruction.loop, count = instruction.count](Block& block, const Slot* slots) {
    loop(block.at(slots[0]), block.at(slots[1]), block.at(slots[2]), block.at(slots[3]), count);
    return Outcome::next;
  };
}

}  // namespace

Site Site::of(const ir::Op& op) {
  Site site{op.code, op.location, op.attrs, op.attrs.get<ir::Order>(ir::Attr::order)};
  if (op.code == OpCode::signal) site.order = ir::Order::release;
  if (site.reads_flag()) site.order = ir::Order::acquire;
  site.has_result = !op.results.empty();
  site.operand_count = static_cast<int>(op.operands.size());
  if (op.operands.empty()) return site;
  site.takes_team = op.operands.back()->type.is_team();
  site.first = op.operands[0]->type;
  site.shape = (op.code == OpCode::load ? op.result() : op.operands.back())->type.shape;
  return site;
}

Outcome Probe::proceed() const {
  if (later_.empty()) return step_(block, slots_);
  return later_.front()->visit({block, site, slots_, step_, later_.subspan(1)});
}

ir::Team Probe::team() const {
  if (site.takes_team) return *block.get<const ir::Team*>(operand(site.operand_count - 1));
  return {.size = block.launch->world->rendezvous.n_pes()};
}

Code with_probes(Code code) {
  std::vector<Instruction>& instructions = code.instructions;
  instructions.back() = marker(OpCode::yield, code.location, Outcome::end);
  instructions.insert(instructions.begin(),
                      marker(OpCode::enter_block, code.location, Outcome::next));
  for (Instruction& instruction : instructions) {
    ++instruction.target;
    if (!instruction.site) continue;
    instruction.step = [site = instruction.site, step = step_of(instruction)](Block& block,
                                                                              const Slot* slots) {
      return Probe(block, *site, slots, step, block.launch->monitors).proceed();
    };
    instruction.loop = nullptr;
  }
  return code;
}

std::int64_t read_word(const std::byte* address, int width) {
  return for_width(width, [address]<class T>(T) -> std::int64_t {
    using Signed = std::make_signed_t<T>;
    return std::atomic_ref(*reinterpret_cast<Signed*>(const_cast<std::byte*>(address))).load();
  });
}

}  // namespace tilewire::cpu
