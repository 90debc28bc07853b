#include "cuda/emit/emitter.h"

#include "cuda/analysis/access_layouts.h"
#include "cuda/analysis/element_bits.h"

namespace tilewire::cuda {

using namespace ir;

Emitter::Emitter(const Kernel& kernel, const Plan& plan)
    : kernel(kernel),
      plan(plan),
      alignment(kernel),
      patterns(kernel, alignment),
      origins(kernel),
      uses_(passes::find_uses(*kernel.body)) {}

std::string Emitter::at(const Value* value, std::string_view index) const {
  const Name& name = names_.at(value);
  return name.uniform ? name.text : format("{}[{}]", name.text, index);
}

std::string Emitter::list(const Values& values) const {
  return join(values, ", ", [&](const Value* value) { return at(value); });
}

std::string Emitter::registers(const Value* value) {
  if (!is_uniform(value)) return names_.at(value).text;
  std::string name = fresh(value->name);
  code.line("{} {}[{}];", type_name(value->type), name, layout(value).register_count());
  code.line("{} {}[r] = {};", each_register(value), name, at(value));
  return name;
}

std::string Emitter::declare(const Value* value) {
  std::string name = fresh(value->name);
  names_[value] = {name, !needs_layout(value->type)};
  if (!needs_layout(value->type)) {
    code.line("{} {}{{}};", type_name(value->type), name);
    return "(&" + name + ")";
  }
  code.line("{} {}[{}];", type_name(value->type), name, layout(value).register_count());
  return name;
}

void Emitter::define(const Value* value, const std::string& expression) {
  alias(value, fresh(value->name));
  code.line("const {} {} = {};", type_name(value->type), at(value), expression);
}

void Emitter::define_each(const Value* value, const std::string& expression) {
  declare(value);
  code.line("{} {} = {};", each_register(value), at(value), expression);
}

void Emitter::assign(const Value* variable, const Value* value) {
  if (at(variable) == at(value)) return;
  if (is_uniform(variable)) return code.line("{} = {};", at(variable), at(value));
  code.line("{} {} = {};", each_register(variable), at(variable), at(value));
}

void Emitter::take_over(const Op& op, std::size_t operand) {
  const Value* value = op.operands[operand];
  if (!is_uniform(value) && passes::is_last_use(op, value, uses_[value]))
    return share(op.result(), value);
  define_each(op.result(), at(value));
}

std::string Emitter::fresh(std::string_view hint) {
  return format("{}_{}", identifier(hint.substr(0, 32), "v"), variables_++);
}

Layout Emitter::layout(const Value* value) const {
  return value->type.layout.value_or(Layout{{}, LinearMap(log2_of(role_threads()))});
}

std::string Emitter::owns(const Layout& layout) {
  return layout.copy_bits() == 0 ? "true" : format("(thread & {}) == 0", layout.copy_bits());
}

std::string Emitter::element(const Layout& layout) {
  return either(applied(layout.threads, "thread"), "|", applied(layout.registers, "r"));
}

std::string Emitter::loop(std::string_view variable, std::int64_t count,
                          const Layout& layout) const {
  return counting(variable, count,
                  layout.register_count() <= std::min(256, kSmRegisters / plan.threads));
}

std::string Emitter::each_register(const Value* value) const {
  return loop("r", layout(value).register_count(), layout(value));
}

std::string Emitter::array_name(const Op& op) const {
  if (op.operands.empty()) return "";
  return join(origins.of(op.operands[0]).parameters, " or ",
              [&](std::size_t i) { return kernel.body->argument(i)->name; });
}

std::string Emitter::site(const Op& op, std::string text) {
  interface.sites.push_back(
      {op.location, array_name(op), op.attrs.get<Compare>(Attr::compare), std::move(text)});
  return format("Site{{world, blocks.id, {}}}", interface.sites.size() - 1);
}

std::string Emitter::scope(Scope asked) const {
  const Scope widened = asked == Scope::device && plan.target.system_scope ? Scope::system : asked;
  return format("Scope::{}", info(Attr::scope).choices[static_cast<int>(widened)]);
}

std::string Emitter::fabric() const {
  if (plan.target.spans_network()) return "Fabric::network";
  if (plan.target.multicast) return "Fabric::switched";
  return plan.target.system_scope ? "Fabric::peers" : "Fabric::one_gpu";
}

std::string Emitter::team(const Op& op) const {
  return team_of(op) != nullptr ? format("(*{})", at(team_of(op))) : "everyone";
}

std::string Emitter::through_multicast(const Value* array) const {
  const Op* multicast = multicast_of(array);
  return multicast != nullptr ? at(multicast->result()) + "_all." : "";
}

std::string Emitter::may_write(const Value* array) const {
  return origins.of(array).remote ? "!failed()" : "true";
}

void Emitter::sync_role() {
  // A warp whose lanes are together passes its own barrier at no cost, unlike a named one.
  if (role_threads() == kWarp) return code.line("sync_warp();");
  code.line("sync_threads({}, {});", barrier_id(), role_threads());
}

void Emitter::region(const Region& region) {
  for (const auto& op : region.ops) {
    code.locate(op->location);
    if (plan.target.observed) observe_before(*this, *op);
    if (plan.target.emulates_link) emulate_link_before(*this, *op);
    if (op->attrs.flag(Attr::network)) open_link(*this);
    const bool known =
        emit_arithmetic(*this, *op) || emit_control(*this, *op) || emit_global_access(*this, *op) ||
        emit_shared_access(*this, *op) || emit_indexed_access(*this, *op) || emit_tma(*this, *op) ||
        emit_pipeline(*this, *op) || emit_product(*this, *op) || emit_communication(*this, *op) ||
        emit_collective(*this, *op) || emit_output(*this, *op);
    if (!known)
      throw Error(ErrorKind::internal, format("`{}` was not lowered", info(op->code).name),
                  op->location);
    if (op->attrs.flag(Attr::network)) close_link(*this);
    if (plan.target.emulates_link) emulate_link_after(*this, *op);
    if (plan.target.observed) observe_after(*this, *op);
  }
}

}  // namespace tilewire::cuda
