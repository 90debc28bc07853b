#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "tilewire/error.h"

/// The tokens of the IR's text form: how each is spelled, and the scanner that reads them back.
namespace tilewire::ir::text {

/// In double quotes, as valid UTF-8 on one line, whatever the bytes.
std::string spell_string(std::string_view bytes);

/// Bare if it is an ASCII identifier, and otherwise as a string.
std::string spell_name(std::string_view name);

/// The shortest text that gives the same bits, and that no integer shares.
std::string spell_real(double number);

/// Reads tokens from a text in which line ends matter and `//` starts a comment.
class Scanner {
 public:
  struct Place {
    int line = 1;
    int column = 1;
  };

  explicit Scanner(std::string_view text) : text_(text) {}

  /// Where the next token starts.
  Place place();
  [[noreturn]] static void fail(Place place, std::string_view message);
  [[noreturn]] void fail_expecting(std::string_view what);

  /// The next token's first character; a line end at the end of the text.
  char peek();
  bool at_end();
  bool at_word();
  bool at_digit();

  bool accept(char symbol);
  bool accept(std::string_view keyword);
  void expect(char symbol);
  void expect(std::string_view keyword);
  /// Passes a line end and the blank lines after it.
  void end_line();
  void skip_blank_lines();

  std::string_view word(std::string_view what);
  std::string string();
  std::string name();
  std::int64_t integer(std::int64_t least = INT64_MIN, std::int64_t most = INT64_MAX);
  /// Such as `(1, 0)`.
  std::vector<std::int64_t> integers(std::int64_t least = INT64_MIN, std::int64_t most = INT64_MAX);
  std::variant<std::int64_t, double> number();

 private:
  void skip_spaces();
  std::string_view rest();
  char escaped_byte();
  double nan_with_bits();

  std::string_view text_;
  std::size_t next_ = 0;
  std::size_t line_start_ = 0;
  int line_ = 1;
};

}  // namespace tilewire::ir::text
