#include <utility>

#include "cuda/analysis/effects.h"
#include "cuda/emit/emitter.h"

// print, assert, and the checks that the language makes.
namespace tilewire::cuda {
namespace {

using namespace ir;

constexpr std::int64_t kMostArguments = 32;  // of one `printf` on a GPU

bool is_among(char letter, std::string_view letters) {
  return letters.find(letter) != std::string_view::npos;
}

/// One thread holds every element, and prints. The lines of other blocks can come between two calls
/// of `printf`, so scalars and small tiles are gathered into as few as possible.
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
    const auto argument = [&](const std::string& index) {
      return format("convert<{}>({})",
                    !integer ? "double"
                    : wide   ? "i64"
                             : "i32",
                    out_.at(value, index));
    };
    const Shape& shape = value->type.shape;
    pattern_ += std::string(shape.size(), '[');
    if (value->type.size() > kMostArguments) {
      print_in_loop(shape, conversion, argument("r"));
    } else {
      for (std::int64_t i = 0; i < value->type.size(); ++i) {
        if (std::ssize(arguments_) == kMostArguments) flush();
        std::size_t ended = 0;
        while (i > 0 && i % period(shape, ended + 1) == 0) ++ended;
        pattern_ += (i > 0 ? separator(ended) : "") + conversion;
        arguments_.push_back(argument(std::to_string(i)));
      }
    }
    pattern_ += std::string(shape.size(), ']');
  }

  /// The elements of the last `axes` axes.
  static std::int64_t period(const Shape& shape, std::size_t axes) {
    return element_count(Shape(shape.end() - static_cast<std::ptrdiff_t>(axes), shape.end()));
  }

  /// What stands between two elements where that many axes start again.
  static std::string separator(std::size_t axes) {
    return std::string(axes, ']') + ", " + std::string(axes, '[');
  }

  void print_in_loop(const Shape& shape, const std::string& conversion,
                     const std::string& argument) {
    flush();
    Code& code = out_.code;
    code.open("{}", counting("r", element_count(shape), false));
    std::string between = "if (r == 0) {}";
    for (std::size_t axes = shape.size(); axes-- > 0;) {
      between += format(" else if (r % {} == 0) print({});", period(shape, axes),
                        c_string(separator(axes)));
    }
    code.line("{}", between);
    code.line("print({}, {});", c_string(conversion), argument);
    code.close();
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
  if (out.interface.n_pes > 0) {
    // A trap would take the context from every PE, and a call would serialise WGMMA.
    code.line("fail({}, FailureKind::assertion);", out.site(op));
    return code.close();
  }
  code.line(
      "print(\"%s:%d: block (%d, %d, %d): assertion failed%s\\n\", {}, {}, blocks.id[0], "
      "blocks.id[1], blocks.id[2], {});",
      c_string(place.file), place.line, c_string(message.empty() ? "" : ": " + message));
  code.line("fail_launch(\"ct.assert_\", {}, {}, {});", c_string(place.file), place.line,
            c_string(place.function));
  code.close();
}

}  // namespace

bool is_checked(const Op& op) {
  return op.code == OpCode::assert_ || op.code == OpCode::list_item ||
         (op.code == OpCode::for_ && !passes::counts_upward(op));
}

void fail_check(Emitter& out, const Op& op, const std::string& problem) {
  if (out.interface.n_pes > 0)
    return out.code.line("fail({}, FailureKind::check);", out.site(op, problem));
  // Any call, even one that is never made, would serialise every WGMMA of the kernel.
  if (contains(*out.kernel.body, OpCode::wgmma)) return out.code.line("trap();  // {}", problem);
  const Frame place = op.location != nullptr ? *op.location : Frame{};
  out.code.line("if (thread == 0) fail_launch({}, {}, {}, {});", c_string(problem),
                c_string(place.file), place.line, c_string(place.function));
}

bool emit_output(Emitter& out, const Op& op) {
  if (op.code == OpCode::print) Printer(out, op).run();
  if (op.code == OpCode::assert_) assertion(out, op);
  return op.code == OpCode::print || op.code == OpCode::assert_;
}

}  // namespace tilewire::cuda
