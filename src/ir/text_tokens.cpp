#include "ir/text_tokens.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <limits>

#include "support/format.h"

namespace tilewire::ir::text {
namespace {

constexpr double kPlainNan = std::numeric_limits<double>::quiet_NaN();

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool starts_word(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }
bool continues_word(char c) { return starts_word(c) || is_digit(c); }

std::string_view leading_word(std::string_view text) {
  if (text.empty() || !starts_word(text.front())) return {};
  return text.substr(0, std::find_if_not(text.begin(), text.end(), continues_word) - text.begin());
}

/// The length of the printable, well-formed UTF-8 character that starts `bytes`, or zero.
std::size_t printable_length(std::string_view bytes) {
  const auto lead = static_cast<std::uint8_t>(bytes.front());
  const std::size_t length = std::countl_one(lead);
  if (length == 0) return lead >= 0x20 && lead != 0x7f ? 1 : 0;
  if (length == 1 || length > 4 || length > bytes.size()) return 0;
  std::uint32_t point = lead & (0x7fU >> length);
  for (const char next : bytes.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    point = point << 6 | (next & 0x3f);
  }
  const std::uint32_t least = length == 2 ? 0xa0 : length == 3 ? 0x800 : 0x10000;
  const bool is_surrogate = point >= 0xd800 && point <= 0xdfff;
  const bool moves_text = point >= 0x2028 && point <= 0x202e;  // line ends and direction marks
  return point >= least && point <= 0x10ffff && !is_surrogate && !moves_text ? length : 0;
}

}  // namespace

std::string spell_string(std::string_view bytes) {
  std::string text = "\"";
  while (!bytes.empty()) {
    const char first = bytes.front();
    const std::size_t length = printable_length(bytes);
    if (first == '"' || first == '\\') text += '\\';
    if (first == '\n') {
      text += "\\n";
    } else if (length == 0) {
      text += format("\\x{:02x}", static_cast<std::uint8_t>(first));
    } else {
      text += bytes.substr(0, length);
    }
    bytes.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return text + '"';
}

std::string spell_name(std::string_view name) {
  return !name.empty() && leading_word(name) == name ? std::string(name) : spell_string(name);
}

std::string spell_real(double number) {
  const auto bits = std::bit_cast<std::uint64_t>(number);
  if (std::isnan(number) && bits != std::bit_cast<std::uint64_t>(kPlainNan)) {
    return format("nan(0x{:x})", bits);
  }
  const std::string text = format("{}", number);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

void Scanner::skip_spaces() {
  next_ = std::min(text_.find_first_not_of(" \t\r", next_), text_.size());
  if (text_.substr(next_).starts_with("//")) {
    next_ = std::min(text_.find('\n', next_), text_.size());
  }
}

std::string_view Scanner::rest() {
  skip_spaces();
  return text_.substr(next_);
}

Scanner::Place Scanner::place() {
  skip_spaces();
  return {line_, static_cast<int>(next_ - line_start_) + 1};
}

void Scanner::fail(Place place, std::string_view message) {
  throw Error(ErrorKind::syntax,
              format("IR text, line {}, column {}: {}", place.line, place.column, message));
}

void Scanner::fail_expecting(std::string_view what) {
  std::string found = at_end() ? "the end of the text" : "the end of the line";
  if (peek() != '\n') found = spell_string(at_word() ? leading_word(rest()) : rest().substr(0, 1));
  fail(place(), format("expected {}, found {}", what, found));
}

bool Scanner::at_end() { return rest().empty(); }
char Scanner::peek() { return at_end() ? '\n' : text_[next_]; }
bool Scanner::at_word() { return starts_word(peek()); }
bool Scanner::at_digit() { return is_digit(peek()); }

bool Scanner::accept(char symbol) {
  if (peek() != symbol) return false;
  ++next_;
  return true;
}

bool Scanner::accept(std::string_view keyword) {
  if (leading_word(rest()) != keyword) return false;
  next_ += keyword.size();
  return true;
}

void Scanner::expect(char symbol) {
  if (!accept(symbol)) fail_expecting(spell_string({&symbol, 1}));
}

void Scanner::expect(std::string_view keyword) {
  if (!accept(keyword)) fail_expecting(spell_string(keyword));
}

void Scanner::end_line() {
  if (peek() != '\n') fail_expecting("the end of the line");
  skip_blank_lines();
}

void Scanner::skip_blank_lines() {
  while (!at_end() && accept('\n')) {
    ++line_;
    line_start_ = next_;
  }
}

std::string_view Scanner::word(std::string_view what) {
  const std::string_view found = leading_word(rest());
  if (found.empty()) fail_expecting(what);
  next_ += found.size();
  return found;
}

char Scanner::escaped_byte() {
  const std::string_view escape = text_.substr(next_, 3);
  if (escape.starts_with('n') || escape.starts_with('"') || escape.starts_with('\\')) {
    ++next_;
    return escape.front() == 'n' ? '\n' : escape.front();
  }
  std::uint8_t byte = 0;
  const char* end = escape.data() + escape.size();
  if (escape.size() != 3 || escape.front() != 'x' ||
      std::from_chars(escape.data() + 1, end, byte, 16).ptr != end) {
    fail(place(), R"(the escapes of a string are \n, \", \\ and \x with two hexadecimal digits)");
  }
  next_ += escape.size();
  return static_cast<char>(byte);
}

std::string Scanner::string() {
  const Place start = place();
  if (!accept('"')) fail_expecting("a string");
  std::string bytes;
  while (next_ < text_.size() && text_[next_] != '\n') {
    const char c = text_[next_++];
    if (c == '"') return bytes;
    bytes += c == '\\' ? escaped_byte() : c;
  }
  fail(start, "this string does not end on its line");
}

std::string Scanner::name() { return peek() == '"' ? string() : std::string(word("a name")); }

std::int64_t Scanner::integer(std::int64_t least, std::int64_t most) {
  const std::string_view digits = rest();
  std::int64_t value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (error == std::errc::invalid_argument) fail_expecting("an integer");
  if (error != std::errc{} || value < least || value > most) {
    fail(place(), format("this integer must be from {} to {}", least, most));
  }
  next_ += end - digits.data();
  return value;
}

std::vector<std::int64_t> Scanner::integers(std::int64_t least, std::int64_t most) {
  std::vector<std::int64_t> values;
  expect('(');
  while (!accept(')')) {
    if (!values.empty()) expect(',');
    values.push_back(integer(least, most));
  }
  return values;
}

double Scanner::nan_with_bits() {
  expect('0');
  expect('x');
  const std::string_view digits = rest();
  std::uint64_t bits = 0;
  const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), bits, 16).ptr;
  if (!std::isnan(std::bit_cast<double>(bits))) fail(place(), "these are not the bits of a NaN");
  next_ += end - digits.data();
  expect(')');
  return std::bit_cast<double>(bits);
}

std::variant<std::int64_t, double> Scanner::number() {
  if (accept("nan")) return accept('(') ? nan_with_bits() : kPlainNan;
  const std::string_view digits = rest();
  double real = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), real);
  if (error == std::errc::invalid_argument) fail_expecting("a number");
  const std::string_view spelled = digits.substr(0, end - digits.data());
  if (spelled.find_first_not_of("-0123456789") == std::string_view::npos) return integer();
  if (error != std::errc{}) fail(place(), "a float64 cannot hold this number");
  next_ += spelled.size();
  return real;
}

}  // namespace tilewire::ir::text
