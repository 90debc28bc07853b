#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>

namespace tilewire {

std::string format_erased(fmt::string_view pattern, fmt::format_args arguments);

struct Formatter {
  template <class... Args>
  std::string operator()(fmt::format_string<const Args&...> pattern,
                         const Args&... arguments) const {
#if FMT_VERSION >= 100000
    return format_erased(pattern.get(), fmt::make_format_args(arguments...));
#else  // It has only the conversion, which later releases deprecate.
    return format_erased(pattern, fmt::make_format_args(arguments...));
#endif
  }
};

/// `fmt::format`, with the library's machinery compiled once instead of in every file. It is an
/// object, so that a call with a `std::string` does not also find `std::format`.
inline constexpr Formatter format;

/// The items of `range`, each turned to text by `show`, with `separator` between them.
template <class Range, class Show>
std::string join(const Range& range, std::string_view separator, Show show) {
  std::string text;
  bool first = true;
  for (const auto& item : range) {
    if (!first) text += separator;
    text += show(item);
    first = false;
  }
  return text;
}

template <class Range>
std::string join(const Range& range, std::string_view separator = ", ") {
  return join(range, separator, [](const auto& item) { return tilewire::format("{}", item); });
}

}  // namespace tilewire
