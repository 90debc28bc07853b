#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ir/ir.h"
#include "support/format.h"

namespace tilewire::cuda {

/// Indented lines of C++, each of which remembers the user's line that it came from.
class Code {
 public:
  template <class... Args>
  void line(fmt::format_string<const Args&...> pattern, const Args&... arguments) {
    add(tilewire::format(pattern, arguments...));
  }

  /// A line that ends in an opening brace.
  template <class... Args>
  void open(fmt::format_string<const Args&...> pattern, const Args&... arguments) {
    const std::string head = tilewire::format(pattern, arguments...);
    add(head + (head.empty() ? "{" : " {"));
    ++depth_;
  }

  /// Opens a block that runs if `condition`, which may be "true".
  void open_if(const std::string& condition);
  void otherwise();
  void close(std::string_view after = "");

  /// Says where the lines that follow come from.
  void locate(const Location& location);
  void append(const Code& other);

  /// For people: a comment names the user's line wherever that changes.
  [[nodiscard]] std::string annotated() const;

  /// For the compiler: `#line` directives make a profiler show the user's source.
  [[nodiscard]] std::string with_directives() const;

 private:
  struct Line {
    int depth;
    std::string text;
    Location location;
  };

  void add(std::string text) { lines_.push_back({depth_, std::move(text), location_}); }

  std::vector<Line> lines_;
  int depth_ = 0;
  Location location_;
};

/// The head of a loop of `variable` from 0 to `count`.
std::string counting(std::string_view variable, std::int64_t count, bool unrolls = true);

/// A C string literal that holds exactly `text`.
std::string c_string(std::string_view text);

/// `text` with all but ASCII letters and digits turned to underscores, and a letter first.
std::string identifier(std::string_view text, std::string_view fallback);

std::string type_name(DType dtype);
std::string type_name(const ir::Type& type);

/// The name of the value of an operation's choice.
std::string_view choice(const ir::Op& op, ir::Attr attr);

/// The value of a `constant`.
std::string literal(const ir::Op& constant);

/// An expression for `map` applied to the unsigned `variable`.
std::string applied(const ir::LinearMap& map, std::string_view variable);

/// Joins two expressions with an operator, leaving out a side that is "0".
std::string either(const std::string& left, std::string_view symbol, const std::string& right);

/// `a && b`, leaving out a side that is "true".
std::string both(const std::string& a, const std::string& b);

}  // namespace tilewire::cuda
