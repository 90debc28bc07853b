#include <algorithm>

#include "ir/builder/fail.h"
#include "ir/builder/operations.h"

namespace tilewire::ir::build {
namespace {

constexpr std::string_view kIntegerConversions = "diuoxX";
constexpr std::string_view kFloatConversions = "eEfFgGaA";
constexpr std::size_t kMaxWidthDigits = 3;

/// Removes from the front of `text` the characters that are in `set`, and returns them.
std::string_view take(std::string_view& text, std::string_view set) {
  const std::string_view taken = text.substr(0, text.find_first_not_of(set));
  text.remove_prefix(taken.size());
  return taken;
}

std::string_view take_number(std::string_view& text) {
  const std::string_view digits = take(text, "0123456789");
  if (digits.size() > kMaxWidthDigits) {
    fail(ErrorKind::unsupported, "A format's width or precision is {}; the limit is 999", digits);
  }
  return digits;
}

/// Reads what follows a `%`, and returns it without its length modifier: the dtype says that.
std::string take_conversion(std::string_view& text) {
  std::string conversion = "%";
  conversion += take(text, "-+ #0");
  conversion += take_number(text);
  if (text.starts_with('.')) {
    text.remove_prefix(1);
    conversion += '.';
    conversion += take_number(text);
  }
  take(text, "hljztL");
  if (text.empty() || (kIntegerConversions.find(text[0]) == std::string_view::npos &&
                       kFloatConversions.find(text[0]) == std::string_view::npos)) {
    fail_type("In the format, {} must be followed by one of {}{}; write %% for a percent sign",
              conversion, kIntegerConversions, kFloatConversions);
  }
  conversion += text[0];
  text.remove_prefix(1);
  return conversion;
}

}  // namespace

void print(Builder& builder, std::string_view pattern, const Operands& values) {
  std::string text;
  Operands operands;
  while (!pattern.empty()) {
    const std::size_t plain = pattern.starts_with("%%") ? 2 : pattern.find('%');
    if (plain != 0) {
      text += pattern.substr(0, plain);
      pattern.remove_prefix(std::min(plain, pattern.size()));
      continue;
    }
    pattern.remove_prefix(1);
    const std::string conversion = take_conversion(pattern);
    if (operands.size() == values.size()) {
      fail_type("The format has more conversions than the {} values given", values.size());
    }
    const Operand& value = values[operands.size()];
    require_tile(value, "a value to print");
    if (is_float(value.dtype()) !=
        (kFloatConversions.find(conversion.back()) != std::string::npos)) {
      fail_type("The format {} cannot print {}", conversion, describe(value));
    }
    text += conversion;
    operands.push_back(value);
  }
  if (operands.size() != values.size()) {
    fail_type("The format has {} conversions for {} values", operands.size(), values.size());
  }
  builder.add(OpCode::print, operands, {}, {{Attr::text, AttrValue{text}}});
}

void assert_that(Builder& builder, const Operand& condition, const std::string& message) {
  if (!condition.type.is_tile() || condition.dtype() != DType::bool_) {
    fail_type("Expected a bool_ tile as the condition, but got {}", describe(condition));
  }
  if (condition.integer() == 1) return;
  builder.add(OpCode::assert_, {condition}, {}, {{Attr::text, AttrValue{message}}});
}

}  // namespace tilewire::ir::build
