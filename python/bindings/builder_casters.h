#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "ir/builder/builder.h"

/// Python names the IR's operations and choices as the text form does: "add", "acq_rel".
namespace nanobind::detail {

template <class Enum, auto Lookup>
struct name_caster {
  NB_TYPE_CASTER(Enum, const_name("str"))

  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    std::string_view name;
    if (!try_cast(source, name)) return false;
    const std::optional<Enum> found = Lookup(name);
    value = found.value_or(Enum{});
    return found.has_value();
  }
};

template <class Enum, tilewire::ir::Attr kAttr>
std::optional<Enum> choice_named(std::string_view name) {
  const auto& choices = info(kAttr).choices;
  const auto found = std::ranges::find(choices, name);
  if (found == choices.end()) return std::nullopt;
  return static_cast<Enum>(found - choices.begin());
}

template <>
struct type_caster<tilewire::ir::OpCode>
    : name_caster<tilewire::ir::OpCode, tilewire::ir::op_named> {};

#define TILEWIRE_CHOICE_CASTER(Enum, attr) \
  template <>                              \
  struct type_caster<tilewire::ir::Enum>   \
      : name_caster<tilewire::ir::Enum,    \
                    choice_named<tilewire::ir::Enum, tilewire::ir::Attr::attr>> {};
TILEWIRE_CHOICE_CASTER(Rounding, rounding)
TILEWIRE_CHOICE_CASTER(Padding, padding)
TILEWIRE_CHOICE_CASTER(Order, order)
TILEWIRE_CHOICE_CASTER(Scope, scope)
TILEWIRE_CHOICE_CASTER(Combine, combine)
TILEWIRE_CHOICE_CASTER(Compare, compare)
TILEWIRE_CHOICE_CASTER(FlagOrdering, ordering)
#undef TILEWIRE_CHOICE_CASTER

}  // namespace nanobind::detail

/// Adds the functions of operations.h as methods.
void bind_builder_channels(nanobind::module_& module,
                           nanobind::class_<tilewire::ir::build::Builder>& builder);
void bind_builder_operations(nanobind::module_& module,
                             nanobind::class_<tilewire::ir::build::Builder>& builder);
