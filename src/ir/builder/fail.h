#pragma once

#include "support/format.h"
#include "tilewire/error.h"

/// The builder's errors carry no location: the front end that catches one knows where it was.
namespace tilewire::ir::build {

template <class... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<const Args&...> pattern,
                       const Args&... arguments) {
  throw Error(kind, tilewire::format(pattern, arguments...));
}

template <class... Args>
[[noreturn]] void fail_type(fmt::format_string<const Args&...> pattern, const Args&... arguments) {
  fail<Args...>(ErrorKind::type, pattern, arguments...);
}

template <class... Args>
[[noreturn]] void fail_value(fmt::format_string<const Args&...> pattern, const Args&... arguments) {
  fail<Args...>(ErrorKind::value, pattern, arguments...);
}

}  // namespace tilewire::ir::build
