// A kernel from a file.

#include <algorithm>
#include <bit>
#include <mutex>
#include <set>

#include "api/channels.h"
#include "api/kernel_code.h"
#include "runtime/aliasing.h"
#include "runtime/kernel_file.h"
#include "runtime/network_use.h"
#include "support/format.h"

namespace tilewire {
namespace {

using runtime::ExportedVariant;

std::string missing_fact(const ir::ArrayFacts& needed, const ir::ArrayFacts& given) {
  if (needed.aligned && !given.aligned) return "an address that is a multiple of 16 bytes";
  if (const std::uint32_t axes = needed.unit_strides & ~given.unit_strides; axes != 0) {
    return format("stride 1 along axis {}", std::countr_zero(axes));
  }
  if (const std::uint32_t axes = needed.aligned_strides & ~given.aligned_strides; axes != 0) {
    return format("a stride that is a multiple of 16 bytes along axis {}", std::countr_zero(axes));
  }
  return "";
}

/// Returns what parameter `i` needs and `given` lacks; empty if it fits.
std::string bind_parameter(const ExportedVariant& exported, std::size_t i, const Argument& given,
                           runtime::Arguments& bound) {
  const ir::Type& type = exported.kernel.body->argument(i)->type;
  const runtime::ArraySignature signature =
      api::bind(bound, given, type.kind, type.index_dtype, type.dtype);
  if (type.is_tile()) return "";
  if (type.is_team())
    return bound.values()[i].team->size == type.members ? ""
                                                        : format("a team of {} PEs", type.members);
  if (signature.dtype != type.dtype || std::ssize(signature.example.shape) != type.rank) {
    return format("{} with {} axes", name(type.dtype), type.rank);
  }
  for (const auto& [parameter, axis, is_stride, value] : exported.static_axes) {
    if (parameter != i) continue;
    for (const ir::ArrayArgument& array : bound.arrays_of(i)) {
      if ((is_stride ? array.strides : array.shape)[axis] == value) continue;
      return format("{} {} along axis {}", is_stride ? "stride" : "extent", value, axis);
    }
  }
  return missing_fact(exported.kernel.facts[i], signature.facts);
}

int fact_count(const ExportedVariant& exported) {
  int count = 0;
  for (const ir::ArrayFacts& facts : exported.kernel.facts) {
    count +=
        facts.aligned + std::popcount(facts.unit_strides) + std::popcount(facts.aligned_strides);
  }
  return count;
}

/// The parameters that one argument of a launch stands for.
struct Group {
  std::string name;
  std::size_t first;
  std::size_t count;
};

/// Only the fields of a channel have names of the form "channel.field".
std::vector<Group> groups_of(const ir::Kernel& kernel) {
  std::vector<Group> groups;
  for (std::size_t i = 0; i < kernel.body->arguments.size(); ++i) {
    const std::string& name = kernel.body->argument(i)->name;
    const std::size_t dot = name.find('.');
    if (dot == std::string::npos || name.ends_with(".team"))
      groups.push_back({name.substr(0, dot), i, 0});
    if (!groups.empty()) ++groups.back().count;
  }
  return groups;
}

/// As `bind_parameter`.
std::string bind_channel(const ExportedVariant& exported, const Group& group, const Argument& given,
                         runtime::Arguments& bound) {
  const auto* channel = std::get_if<const Channel*>(&given.value());
  if (channel == nullptr) throw Error(ErrorKind::argument_type, "it must be a channel");
  const std::vector<api::ChannelField> fields = api::fields_of((*channel)->made());
  const auto parameters =
      std::span(exported.kernel.body->arguments).subspan(group.first, group.count);
  const auto is_for = [](const api::ChannelField& field, const auto& parameter) {
    return parameter->name.ends_with(field.name);
  };
  if (!std::ranges::equal(fields, parameters, is_for)) return "another kind of channel";
  for (std::size_t i = 0; i < fields.size(); ++i) {
    const std::string lack = bind_parameter(exported, group.first + i, fields[i].value, bound);
    if (!lack.empty()) return format("{} in its {}", lack, fields[i].name);
  }
  return "";
}

class ExportedKernel final : public api::KernelCode {
 public:
  explicit ExportedKernel(std::vector<ExportedVariant> variants) : exported_(std::move(variants)) {
    // Code for arrays that lie apart is the faster, so it is tried first.
    std::ranges::stable_sort(exported_, {}, [](const ExportedVariant& exported) {
      return std::pair(-fact_count(exported),
                       std::ranges::count_if(exported.kernel.aliasing, &ir::Alias::group));
    });
    for (const ExportedVariant& exported : exported_) {
      groups_.push_back(groups_of(exported.kernel));
      alias_finders_.emplace_back(exported.kernel);
      network_uses_.emplace_back(exported.kernel);
    }
  }

  std::shared_ptr<const runtime::Variant> variant_for(
      std::span<const Argument> given, const Setting& setting,
      std::optional<runtime::Arguments>& bound) override {
    std::optional<Error> refusal;
    // The first that fits but for the way in which the arrays overlap.
    std::optional<std::size_t> to_recompile;
    ir::Aliasing new_aliasing;
    std::optional<cuda::Target> new_target;
    for (std::size_t i = 0; i < exported_.size(); ++i) {
      const ExportedVariant& exported = exported_[i];
      // The last is the most general, so its reason is the one to give.
      refusal = bind(i, given, setting.n_pes, bound.emplace());
      if (refusal) continue;
      ir::Aliasing aliasing = alias_finders_[i](*bound);
      const std::optional<cuda::Target> target = network_uses_[i].narrow(setting.target, *bound);
      if (runtime::covers(exported.kernel.aliasing, aliasing))
        return variant_of(exported, exported.kernel.aliasing, target);
      if (to_recompile) continue;
      to_recompile = i;
      new_aliasing = std::move(aliasing);
      new_target = target;
    }
    if (!to_recompile) throw Error(*refusal);
    bind(*to_recompile, given, setting.n_pes, bound.emplace());
    return variant_of(exported_[*to_recompile], new_aliasing, new_target);
  }

 private:
  struct Made {
    const ExportedVariant* exported;
    ir::Aliasing aliasing;
    std::optional<cuda::Target> target;
    std::shared_ptr<const runtime::Variant> variant;
  };

  std::optional<Error> bind(std::size_t variant, std::span<const Argument> given, int n_pes,
                            runtime::Arguments& bound) const {
    const ExportedVariant& exported = exported_[variant];
    const ir::Kernel& kernel = exported.kernel;
    const std::vector<Group>& groups = groups_[variant];
    if (given.size() != groups.size()) {
      const auto name_of = [](const Group& group) { return group.name; };
      return Error(ErrorKind::argument_type,
                   format("{}({}) takes {} arguments, not {}", kernel.name,
                          join(groups, ", ", name_of), groups.size(), given.size()));
    }
    if (kernel.n_pes != 0 && kernel.n_pes != n_pes) {
      return Error(
          ErrorKind::comm,
          format("{}() was exported for a world of {} PEs, and {}", kernel.name, kernel.n_pes,
                 n_pes == 0 ? "this thread is no PE" : format("this one has {}", n_pes)));
    }
    for (std::size_t i = 0; i < given.size(); ++i) {
      std::optional<Error> error;
      try {
        const Group& group = groups[i];
        const std::string lack = group.count == 1
                                     ? bind_parameter(exported, group.first, given[i], bound)
                                     : bind_channel(exported, group, given[i], bound);
        if (!lack.empty()) error.emplace(ErrorKind::argument_value, "it was exported for " + lack);
      } catch (const Error& thrown) {
        error = thrown;
      }
      if (error) return api::about_argument(*error, groups[i].name, kernel.name);
    }
    return std::nullopt;
  }

  std::shared_ptr<const runtime::Variant> variant_of(const ExportedVariant& exported,
                                                     const ir::Aliasing& aliasing,
                                                     const std::optional<cuda::Target>& target) {
    const std::lock_guard lock(mutex_);
    for (const Made& made : made_) {
      if (made.exported == &exported && made.aliasing == aliasing && made.target == target)
        return made.variant;
    }
    const auto no_timeouts = runtime::note_compile();
    made_.push_back(
        {&exported, aliasing, target, runtime::make_variant(exported, aliasing, target)});
    return made_.back().variant;
  }

  std::vector<ExportedVariant> exported_;
  std::vector<std::vector<Group>> groups_;           // for each of those
  std::vector<runtime::AliasFinder> alias_finders_;  // likewise
  std::vector<runtime::NetworkUse> network_uses_;    // likewise
  std::mutex mutex_;
  std::vector<Made> made_;
};

}  // namespace

Kernel Kernel::load(const std::filesystem::path& file, const std::string& name) {
  std::vector<ExportedVariant> variants = runtime::read_kernel_file(file);
  std::set<std::string> names;
  for (const ExportedVariant& variant : variants) names.insert(variant.kernel.name);
  if (name.empty() ? names.size() != 1 : !names.contains(name)) {
    throw Error(ErrorKind::argument_value,
                format("{} holds the kernels {}; name one of them", file.string(), join(names)));
  }
  std::erase_if(variants,
                [&](const auto& variant) { return !name.empty() && variant.kernel.name != name; });
  return Kernel(std::make_shared<ExportedKernel>(std::move(variants)));
}

}  // namespace tilewire
