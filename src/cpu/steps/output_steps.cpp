#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <span>
#include <string_view>
#include <utility>

#include "cpu/block.h"
#include "cpu/steps/steps.h"
#include "support/format.h"

namespace tilewire::cpu {
namespace {

/// One call for the whole text, so that the lines of different blocks do not mix.
void write_to_standard_output(std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = ::write(STDOUT_FILENO, text.data(), text.size());
    if (written < 0 && errno != EINTR) return;
    if (written > 0) text.remove_prefix(written);
  }
}

/// One operand of a print, with the plain text before it.
struct Field {
  std::string before;
  std::string options;  // the flags, width and precision
  char conversion;
  ir::Type type;

  void append_tile(std::string& text, const Block& block, Slot& element,
                   std::span<const std::int64_t> shape) const {
    if (shape.empty()) {
      append_element(text, block.integer(element, byte_width(type.dtype)));
      element += byte_width(type.dtype);
      return;
    }
    text += '[';
    for (std::int64_t i = 0; i < shape[0]; ++i) {
      if (i > 0) text += ", ";
      append_tile(text, block, element, shape.subspan(1));
    }
    text += ']';
  }

  void append_element(std::string& text, std::int64_t extended) const {
    const auto bits = static_cast<unsigned long long>(extended);
    if (is_float(type.dtype)) return append(text, {conversion}, decode_float(bits, type.dtype));
    const bool decimal = conversion == 'd' || conversion == 'i';
    const bool is_signed = is_signed_integer(type.dtype);
    if (is_signed && decimal) return append(text, "lld", static_cast<long long>(extended));
    // As in C, a narrow signed integer is first made an int.
    const int width = is_signed ? std::max(bit_width(type.dtype), 32) : bit_width(type.dtype);
    append(text, {'l', 'l', decimal ? 'u' : conversion}, bits & (~0ULL >> (64 - width)));
  }

  template <class T>
  void append(std::string& text, const std::string& ending, T value) const {
    const std::string pattern = "%" + options + ending;
    const int length = std::snprintf(nullptr, 0, pattern.c_str(), value);
    if (length <= 0) return;
    text.resize(text.size() + length);
    std::snprintf(&text[text.size() - length], length + 1, pattern.c_str(), value);
  }
};

Step print_step(const ir::Op& op) {
  const std::string pattern = op.attrs.text(ir::Attr::text);
  const auto malformed = [&] {
    return Error(ErrorKind::type, "print: the format does not suit the values: " + pattern,
                 op.location);
  };
  std::vector<Field> fields;
  std::string plain;
  for (std::size_t i = 0; i < pattern.size(); ++i) {
    if (pattern[i] != '%' || pattern[++i] == '%') {
      plain += pattern[i];
      continue;
    }
    // Only a conversion that suits its operand ever reaches the C library.
    const std::size_t end = pattern.find_first_not_of("+- #.0123456789", i);
    if (end == std::string::npos || fields.size() == op.operands.size()) throw malformed();
    const ir::Type& type = op.operands[fields.size()]->type;
    const std::string_view suitable = is_float(type.dtype) ? "eEfFgGaA" : "diuoxX";
    if (suitable.find(pattern[end]) == std::string_view::npos) throw malformed();
    fields.push_back({std::exchange(plain, ""), pattern.substr(i, end - i), pattern[end], type});
    i = end;
  }
  return [fields, ending = plain](Block& block, const Slot* slots) {
    std::string text;
    for (const Field& field : fields) {
      Slot element = *slots++;
      text += field.before;
      field.append_tile(text, block, element, field.type.shape);
    }
    write_to_standard_output(text + ending);
    return Outcome::next;
  };
}

std::string describe_element(std::int64_t number, const ir::Shape& shape) {
  if (shape.empty()) return "";
  ir::Shape position(shape.size());
  for (std::size_t k = shape.size(); k-- > 0; number /= shape[k]) position[k] = number % shape[k];
  return format(" at element [{}]", join(position));
}

Step assert_step(const ir::Op& op) {
  const std::string text = op.attrs.text(ir::Attr::text);
  return [shape = op.operands[0]->type.shape, count = op.operands[0]->type.size(),
          message = text.empty() ? "" : ": " + text](Block& block, const Slot* slots) {
    const auto* truths = block.elements<std::uint8_t>(slots[0]);
    if (std::memchr(truths, 0, count) == nullptr) return Outcome::next;
    std::string lines;
    std::string first_failure;
    for (std::int64_t i = 0; i < count; ++i) {
      if (truths[i] != 0) continue;
      const std::string failure = "assertion failed" + describe_element(i, shape) + message;
      lines += format("{}: {}\n", block.describe(), failure);
      if (first_failure.empty()) first_failure = failure;
    }
    write_to_standard_output(lines);
    throw Error(ErrorKind::runtime, first_failure);
  };
}

}  // namespace

Step output_step(const ir::Op& op) {
  return op.code == ir::OpCode::print ? print_step(op) : assert_step(op);
}

}  // namespace tilewire::cpu
