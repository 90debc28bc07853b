#include "cuda/emit/code.h"

#include <array>
#include <bit>
#include <cmath>
#include <map>

#include "support/float_formats.h"

namespace tilewire::cuda {

using namespace ir;

void Code::open_if(const std::string& condition) {
  open("{}", condition == "true" ? "" : "if (" + condition + ")");
}

void Code::otherwise() {
  close(" else {");
  ++depth_;
}

void Code::close(std::string_view after) {
  --depth_;
  add("}" + std::string(after));
}

void Code::locate(const Location& location) {
  if (location != nullptr) location_ = location;
}

void Code::append(const Code& other) {
  for (const Line& line : other.lines_)
    lines_.push_back({depth_ + line.depth, line.text, line.location});
}

std::string Code::annotated() const {
  std::string text;
  const Frame* last = nullptr;
  for (const Line& line : lines_) {
    const std::string indent(2 * static_cast<std::size_t>(line.depth), ' ');
    const Frame* frame = line.location.get();
    if (frame != nullptr && !line.text.starts_with('}') &&
        (last == nullptr || last->line != frame->line || last->file != frame->file)) {
      text += format("{}// {}:{}\n", indent,
                     c_string(frame->file.substr(frame->file.rfind('/') + 1)), frame->line);
      last = frame;
    }
    text += indent + line.text + "\n";
  }
  return text;
}

std::string Code::with_directives() const {
  // The name passes through PTX, whose strings have no escapes.
  const auto plain = [](std::string name) {
    for (char& c : name) c = c >= ' ' && c <= '~' && c != '"' && c != '\\' ? c : '_';
    return c_string(name);
  };
  std::string text;
  const std::string* file = nullptr;
  for (const Line& line : lines_) {
    if (line.location != nullptr && line.location->line > 0) {
      const bool same = file != nullptr && *file == line.location->file;
      file = &line.location->file;
      text += format("#line {} {}\n", line.location->line, same ? "" : plain(*file));
    }
    text += line.text + "\n";
  }
  return text;
}

std::string counting(std::string_view variable, std::int64_t count, bool unrolls) {
  return format("{0} for (u32 {1} = 0; {1} < {2}; ++{1})", unrolls ? "UNROLL" : "ROLLED", variable,
                count);
}

std::string c_string(std::string_view text) {
  std::string result = "\"";
  for (const char c : text) {
    const bool plain = c >= ' ' && c <= '~' && c != '"' && c != '\\' && c != '?';
    result += plain       ? std::string(1, c)
              : c == '\n' ? "\\n"
                          : format("\\{:03o}", static_cast<unsigned char>(c));
  }
  return result + "\"";
}

std::string identifier(std::string_view text, std::string_view fallback) {
  const auto is_letter = [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); };
  std::string name(text.empty() || !is_letter(text[0]) ? fallback : "");
  for (const char c : text) name += is_letter(c) || (c >= '0' && c <= '9') ? c : '_';
  return name;
}

std::string type_name(DType dtype) {
  static constexpr std::array<const char*, kDTypeCount> kNames{
      "bool", "i8",    "i16",    "i32",  "i64",  "u8",   "u16",  "u32",  "u64", "f16",
      "bf16", "float", "double", "tf32", "e4m3", "e5m2", "e8m0", "e5m3", "e2m1"};
  return kNames.at(static_cast<int>(dtype));
}

std::string type_name(const Type& type) {
  if (type.is_tile()) return type_name(type.dtype);
  if (type.kind == Type::Kind::shared) return "u32";
  if (type.is_team()) return format("TeamPointer<{}>", type.members);
  return format("{}<{}, {}, {}>", type.is_array() ? "Array" : "List", type_name(type.dtype),
                type.rank, type_name(type.index_dtype));
}

std::string_view choice(const Op& op, Attr attr) { return info(attr).choices[op.attrs.get(attr)]; }

std::string literal(const Op& constant) {
  const DType dtype = constant.result()->type.dtype;
  if (!is_float(dtype)) {
    const std::int64_t value = constant.attrs.get(Attr::value);
    if (dtype == DType::bool_) return value != 0 ? "true" : "false";
    if (dtype == DType::int32 && value >= 0 && value <= INT32_MAX) return std::to_string(value);
    return format("static_cast<{}>({:#x}ULL)", type_name(dtype), static_cast<std::uint64_t>(value));
  }
  const double value = constant.attrs.real(Attr::value);
  if (std::isfinite(value) && dtype == DType::float32)
    return format("{:#}f", static_cast<float>(value));
  if (std::isfinite(value) && dtype == DType::float64) return format("{:#}", value);
  return format("from_word<{}>({:#x}ULL)", type_name(dtype), encode_float(value, dtype));
}

std::string applied(const LinearMap& map, std::string_view variable) {
  // Bits that move by the same distance move together.
  std::map<int, std::uint32_t> masks;
  for (int from = 0; from < std::ssize(map); ++from) {
    for (std::uint32_t rest = map[from]; rest != 0; rest &= rest - 1)
      masks[std::countr_zero(rest) - from] |= 1U << from;
  }
  std::string text = "0";
  for (const auto& [shift, mask] : masks) {
    const std::string bits = format("({} & {})", variable, mask);
    text = either(
        text, "^",
        shift == 0 ? bits : format("({} {} {})", bits, shift > 0 ? "<<" : ">>", std::abs(shift)));
  }
  return text;
}

std::string either(const std::string& left, std::string_view symbol, const std::string& right) {
  if (left == "0") return right;
  return right == "0" ? left : format("({} {} {})", left, symbol, right);
}

std::string both(const std::string& a, const std::string& b) {
  if (a == "true") return b;
  return b == "true" ? a : a + " && " + b;
}

}  // namespace tilewire::cuda
