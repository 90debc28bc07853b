#include <utility>

#include "cuda/emit/emitter.h"

// print and assert.
namespace tilewire::cuda {
namespace {

using namespace ir;

bool is_among(char letter, std::string_view letters) {
  return letters.find(letter) != std::string_view::npos;
}

/// One thread holds every element, and prints. The lines of other blocks can come between two calls
/// of `printf`, so scalars are gathered into as few as possible.
class Printer {
 public:
  Printer(Emitter& out, const Op& op) : out_(out), op_(op) {}

  void run() {
    const std::string text = op_.attrs.text(Attr::text);
    out_.code.open("if (thread == 0)");
    std::size_t operand = 0;
    for (std::size_t at = 0; at < text.size(); ++at) {
      if (text[at] != '%') {
        pattern_ += text[at];
        continue;
      }
      const std::size_t end = text.find_first_not_of("-+ #0123456789.", at + 1);
      if (end == at + 1 && text[end] == '%') {
        pattern_ += "%%";
      } else if (end == std::string::npos || operand == op_.operands.size() ||
                 !is_among(text[end], "diuoxXeEfFgGaA")) {
        throw Error(ErrorKind::value, "the format does not fit what is printed", op_.location);
      } else {
        convert(op_.operands[operand++], text.substr(at, end - at), text[end]);
      }
      at = end;
    }
    flush();
    out_.code.close();
  }

 private:
  void convert(const Value* value, const std::string& options, char letter) {
    const bool integer = is_among(letter, "diuoxX");
    const DType dtype = value->type.dtype;
    const bool wide = integer && byte_width(dtype) == 8;
    if (is_unsigned_integer(dtype) && is_among(letter, "di")) letter = 'u';
    const std::string conversion = options + (wide ? "ll" : "") + letter;
    const std::string argument = format("convert<{}>({})",
                                        !integer ? "double"
                                        : wide   ? "i64"
                                                 : "i32",
                                        out_.at(value));
    if (!value->type.shape.empty()) return print_tile(value->type.shape, conversion, argument);
    constexpr std::size_t kMostArguments = 32;
    if (arguments_.size() == kMostArguments) flush();
    pattern_ += conversion;
    arguments_.push_back(argument);
  }

  void print_tile(const Shape& shape, const std::string& conversion, const std::string& argument) {
    pattern_ += std::string(shape.size(), '[');
    flush();
    Code& code = out_.code;
    code.open("{}", counting("r", element_count(shape), false));
    std::string separator = "if (r == 0) {}";
    for (std::size_t inner = shape.size(); inner-- > 0;) {
      const std::int64_t period =
          element_count(Shape(shape.end() - static_cast<std::ptrdiff_t>(inner), shape.end()));
      separator += format(" else if (r % {} == 0) print(\"{}, {}\");", period,
                          std::string(inner, ']'), std::string(inner, '['));
    }
    code.line("{}", separator);
    code.line("print({}, {});", c_string(conversion), argument);
    code.close();
    pattern_ = std::string(shape.size(), ']');
  }

  void flush() {
    if (pattern_.empty()) return;
    arguments_.insert(arguments_.begin(), c_string(std::exchange(pattern_, "")));
    out_.code.line("print({});", join(std::exchange(arguments_, {})));
  }

  Emitter& out_;
  const Op& op_;
  std::string pattern_;
  std::vector<std::string> arguments_;
};

void assertion(Emitter& out, const Op& op) {
  const Frame place = op.location != nullptr ? *op.location : Frame{};
  const std::string message = op.attrs.text(Attr::text);
  const Value* condition = op.operands[0];
  Code& code = out.code;
  code.open("{} if ({})", out.each_register(condition),
            both(Emitter::owns(out.layout(condition)), "!" + out.at(condition)));
  code.line(
      "print(\"%s:%d: block (%d, %d, %d): assertion failed%s\\n\", {}, {}, blocks.id[0], "
      "blocks.id[1], blocks.id[2], {});",
      c_string(place.file), place.line, c_string(message.empty() ? "" : ": " + message));
  code.line("fail_launch(\"ct.assert_\", {}, {}, {});", c_string(place.file), place.line,
            c_string(place.function));
  code.close();
}

}  // namespace

bool emit_output(Emitter& out, const Op& op) {
  if (op.code == OpCode::print) Printer(out, op).run();
  if (op.code == OpCode::assert_) assertion(out, op);
  return op.code == OpCode::print || op.code == OpCode::assert_;
}

}  // namespace tilewire::cuda
