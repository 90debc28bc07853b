#include <algorithm>
#include <unordered_map>

#include "ir/text.h"
#include "ir/text_tokens.h"
#include "support/format.h"

namespace tilewire::ir {
namespace {

using text::spell_name;
using text::spell_string;

/// The type without its layout or offsets.
std::string spell_elements(const Type& type) {
  const std::string_view dtype = name(type.dtype);
  switch (type.kind) {
    case Type::Kind::tile:
      if (type.shape.empty()) return std::string(dtype);
      return format("{}[{}]", dtype, join(type.shape, "x"));
    case Type::Kind::shared: return "shared " + spell_elements(Type::tile(type.dtype, type.shape));
    case Type::Kind::array:
    case Type::Kind::list:
      return format("{}<{}, {}{}>", type.is_array() ? "array" : "list", dtype, type.rank,
                    type.index_dtype == DType::int32 ? "" : format(", {}", name(type.index_dtype)));
    case Type::Kind::team: return format("team<{}>", type.members);
    case Type::Kind::channel: break;
  }
  return "channel";
}

/// Empty for a type that does not say where its elements live.
std::string spell_placement(const Type& type) {
  if (type.kind == Type::Kind::shared) return format("<offsets=({})>", join(type.offsets));
  if (!type.is_tile() || !type.layout) return "";
  return format("<registers=({}) threads=({})>", join(type.layout->registers),
                join(type.layout->threads));
}

std::string spell_attribute(const Attributes::Entry& entry) {
  const AttrInfo& about = info(entry.attr);
  if (const auto* real = std::get_if<double>(&entry.value)) {
    return format(" {}={}", about.name, text::spell_real(*real));
  }
  if (const auto* bytes = std::get_if<std::string>(&entry.value)) {
    return format(" {}={}", about.name, spell_string(*bytes));
  }
  if (const auto* integers = std::get_if<std::vector<std::int64_t>>(&entry.value)) {
    return format(" {}=({})", about.name, join(*integers));
  }
  const auto integer = std::get<std::int64_t>(entry.value);
  if (about.kind == AttrKind::flag) return format(" {}", about.name);
  if (integer >= 0 && integer < std::ssize(about.choices)) {
    return format(" {}={}", about.name, about.choices[integer]);
  }
  return format(" {}={}", about.name, integer);
}

std::string spell_attributes(const Op& op) {
  std::vector<Attributes::Entry> entries = op.attrs.entries();
  // A zero is never stored, but a reader wants to see these even then.
  for (const Attr attr : info(op.code).attributes) {
    const bool is_essential =
        attr == Attr::value || attr == Attr::axis || attr == Attr::compare || attr == Attr::combine;
    const auto at = std::find_if(entries.begin(), entries.end(),
                                 [&](const auto& entry) { return entry.attr >= attr; });
    if (is_essential && (at == entries.end() || at->attr != attr)) entries.emplace(at, attr, 0);
  }
  return join(entries, "", spell_attribute);
}

std::string spell_axes(std::string_view fact, std::uint32_t mask) {
  std::vector<int> axes;
  for (int axis = 0; axis < kMaxRank; ++axis) {
    if ((mask >> axis & 1U) != 0) axes.push_back(axis);
  }
  return axes.empty() ? "" : format(" {}=({})", fact, join(axes));
}

std::string spell_facts(const ArrayFacts& facts) {
  return (facts.aligned ? " aligned" : "") + spell_axes("unit_strides", facts.unit_strides) +
         spell_axes("aligned_strides", facts.aligned_strides) +
         (facts.is_restrict ? " restrict" : "");
}

std::string spell_alias(const Alias& alias) {
  if (alias.group == 0) return "";
  return format(" alias_group={}{}", alias.group, alias.identical ? " identical" : "");
}

std::string spell_hints(const Hints& hints) {
  const auto unless_default = [&](std::string_view hint, int Hints::*field) {
    return hints.*field == Hints{}.*field ? "" : format(" {}={}", hint, hints.*field);
  };
  return unless_default("num_ctas", &Hints::num_ctas) +
         unless_default("occupancy", &Hints::occupancy) +
         unless_default("num_worker_warps", &Hints::num_worker_warps) +
         unless_default("opt_level", &Hints::opt_level) +
         (hints.cooperative ? " cooperative" : "") +
         (hints.maps_in_shared ? " maps_in_shared" : "");
}

/// Names are given in the order of the text, so that equal kernels print alike.
class Printer {
 public:
  std::string print(const Kernel& kernel) {
    body_ = format("kernel {}(", spell_name(kernel.name));
    for (std::size_t i = 0; i < kernel.body->arguments.size(); ++i) {
      body_ += "\n  " + define(*kernel.body->argument(i));
      if (i < kernel.facts.size()) body_ += spell_facts(kernel.facts[i]);
      if (i < kernel.aliasing.size()) body_ += spell_alias(kernel.aliasing[i]);
      body_ += ",";
    }
    body_ += kernel.body->arguments.empty() ? ")" : "\n)";
    if (kernel.n_pes != 0) body_ += format(" n_pes={}", kernel.n_pes);
    body_ += spell_hints(kernel.hints) + refer_to(kernel.location);
    print_ops(*kernel.body, 0);
    return format("tilewire-ir {}\n\n{}{}{}\n{}{}", kTextVersion, placement_table_,
                  placement_table_.empty() ? "" : "\n", body_, frame_table_.empty() ? "" : "\n",
                  frame_table_);
  }

 private:
  /// `stem`, then `stem.1`, `stem.2` and so on.
  std::string unique(const std::string& stem) {
    const int earlier = stem_counts_[stem]++;
    return earlier == 0 ? stem : format("{}.{}", stem, earlier);
  }

  std::string spell_type(const Type& type) {
    const std::string placement = spell_placement(type);
    if (placement.empty()) return spell_elements(type);
    const auto [entry, is_new] = placements_.emplace(placement, placements_.size());
    if (is_new) placement_table_ += format("#{} = {}\n", entry->second, placement);
    return format("{}#{}", spell_elements(type), entry->second);
  }

  std::string define(const Value& value) {
    const std::string& label = labels_[&value] =
        value.name.empty() ? format("%{}", unnamed_count_++) : unique("%" + spell_name(value.name));
    return format("{}: {}", label, spell_type(value.type));
  }

  std::string define(const std::vector<std::unique_ptr<Value>>& values) {
    return join(values, ", ", [&](const auto& value) { return define(*value); });
  }

  std::string use(const Value* value) const {
    const auto found = labels_.find(value);
    return found == labels_.end() ? "%<undefined>" : found->second;
  }

  /// A frame is labelled by its line, which is what a reader most wants to know of it.
  std::string refer_to(const Location& location) {
    if (!location) return "";
    if (const auto known = frames_.find(location.get()); known != frames_.end()) {
      return known->second;
    }
    const Frame& frame = *location;
    const std::string caller = refer_to(frame.caller);
    const std::string description =
        format("{} {}:{}-{}:{} in {}{}", spell_string(frame.file), frame.line, frame.column,
               frame.last_line, frame.end_column, spell_name(frame.function),
               caller.empty() ? "" : " from" + caller);
    std::string& label = frame_labels_[description];
    if (label.empty()) {
      label = unique(format("@{}", frame.line));
      frame_table_ += format("{} = {}\n", label, description);
    }
    return frames_[&frame] = " " + label;
  }

  void print_ops(const Region& region, std::size_t depth) {
    body_ += " {\n";
    for (const auto& op : region.ops) print_op(*op, depth + 1);
    body_.append(2 * depth, ' ') += '}';
  }

  void print_op(const Op& op, std::size_t depth) {
    body_.append(2 * depth, ' ');
    if (!op.results.empty()) body_ += define(op.results) + " = ";
    body_ += info(op.code).name;
    body_ += join(op.operands, ",", [&](const Value* operand) { return " " + use(operand); });
    body_ += spell_attributes(op) + refer_to(op.location);
    for (const auto& region : op.regions) {
      if (region != op.regions.front()) body_ += op.code == OpCode::if_ ? " else" : " and";
      if (!region->arguments.empty()) body_ += " (" + define(region->arguments) + ")";
      print_ops(*region, depth);
    }
    body_ += '\n';
  }

  std::string body_;
  std::string placement_table_;
  std::string frame_table_;
  std::unordered_map<const Value*, std::string> labels_;
  std::unordered_map<const Frame*, std::string> frames_;
  std::unordered_map<std::string, std::string> frame_labels_;
  std::unordered_map<std::string, int> placements_;
  std::unordered_map<std::string, int> stem_counts_;
  int unnamed_count_ = 0;
};

}  // namespace

std::string to_text(const Type& type) { return spell_elements(type) + spell_placement(type); }

std::string to_text(const Kernel& kernel) { return Printer().print(kernel); }

}  // namespace tilewire::ir
