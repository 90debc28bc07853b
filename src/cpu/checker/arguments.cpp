#include "cpu/checker/arguments.h"

#include <algorithm>

#include "support/extent.h"
#include "support/format.h"

namespace tilewire::cpu::check {
namespace {

/// What a kernel does to some memory.
struct Uses {
  unsigned kinds = 0;  // a bit for each `AccessKind`
  bool acquired = false;

  [[nodiscard]] bool has(AccessKind kind) const {
    return (kinds >> static_cast<int>(kind) & 1) != 0;
  }
  [[nodiscard]] bool can_conflict() const {
    return has(AccessKind::write) || (has(AccessKind::atomic_write) && has(AccessKind::read));
  }
};

std::vector<Uses> uses_by_parameter(const Code& code) {
  const bool observes = std::ranges::any_of(code.instructions, [](const Instruction& instruction) {
    return instruction.site && instruction.site->is_atomic() && instruction.site->result_is_used;
  });
  std::vector<Uses> uses(code.parameters.size());
  for (const Instruction& instruction : code.instructions) {
    if (!instruction.site || !instruction.site->is_access()) continue;
    const Site& site = *instruction.site;
    for (const std::size_t parameter : site.parameters) {
      uses[parameter].kinds |= 1U << static_cast<int>(kind_of(site));
      uses[parameter].acquired |= site.acquires() && (observes || site.reads_flag());
    }
  }
  return uses;
}

}  // namespace

AccessKind kind_of(const Site& access) {
  if (!access.is_atomic() ||
      access.attributes.get<ir::Scope>(ir::Attr::scope) == ir::Scope::block) {
    return access.writes() ? AccessKind::write : AccessKind::read;
  }
  return access.writes() ? AccessKind::atomic_write : AccessKind::atomic_read;
}

NamedArray name_array(std::int32_t parameter, std::string name, const tilewire::ArrayView& view) {
  const Extent extent = extent_of(view);
  return {.parameter = parameter,
          .name = std::move(name),
          .data = view.data,
          .width = byte_width(view.dtype),
          .shape = {view.shape.begin(), view.shape.end()},
          .strides = {view.strides.begin(), view.strides.end()},
          .low = extent.start,
          .high = extent.start + extent.bytes};
}

std::vector<NamedArray> name_arrays(const Code& code, std::span<const ir::Argument> arguments) {
  std::vector<NamedArray> arrays;
  for (std::int32_t i = 0; i < std::ssize(arguments); ++i) {
    const Parameter& parameter = code.parameters[i];
    const auto add = [&](const ir::ArrayArgument& array, std::string name) {
      arrays.push_back(name_array(i, std::move(name),
                                  {.data = static_cast<std::byte*>(array.data),
                                   .dtype = parameter.type.dtype,
                                   .shape = array.shape,
                                   .strides = array.strides}));
    };
    if (parameter.type.is_array()) add(arguments[i].array, parameter.name);
    if (parameter.type.kind != ir::Type::Kind::list) continue;
    for (std::size_t item = 0; item < arguments[i].list.size(); ++item) {
      add(arguments[i].list[item], format("{}[{}]", parameter.name, item));
    }
  }
  return arrays;
}

WatchedMemory watch_private_memory(History& history, const Launch& launch) {
  std::vector<const NamedArray*> arrays;
  for (const NamedArray& array : launch.arrays) {
    if (array.low < array.high && history.find_symmetric(array.low) == nullptr) {
      arrays.push_back(&array);
    }
  }
  std::ranges::sort(arrays, {}, &NamedArray::low);

  const std::vector<Uses> uses = uses_by_parameter(*launch.code);
  WatchedMemory memory;
  for (std::size_t i = 0; i < arrays.size();) {
    const std::byte* const low = arrays[i]->low;
    const std::byte* high = arrays[i]->high;
    Uses together;
    for (; i < arrays.size() && arrays[i]->low < high; ++i) {
      high = std::max(high, arrays[i]->high);
      together.kinds |= uses[arrays[i]->parameter].kinds;
      together.acquired |= uses[arrays[i]->parameter].acquired;
    }
    Watched& watched = memory[low];
    watched.memory = {const_cast<std::byte*>(low), static_cast<std::size_t>(high - low)};
    watched.has_listeners = together.acquired;
    if (together.can_conflict()) {
      watched.region = std::make_unique<Shadow::Region>(history.shadow, watched.memory, false);
    }
  }
  return memory;
}

}  // namespace tilewire::cpu::check
