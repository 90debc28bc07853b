#include <algorithm>
#include <climits>
#include <unordered_map>

#include "ir/text.h"
#include "ir/text_tokens.h"
#include "ir/verify.h"
#include "support/format.h"

namespace tilewire::ir {
namespace {

using text::Scanner;
using text::spell_name;
using Place = Scanner::Place;

// Regions and chains of frames are walked and destroyed by recursion.
constexpr int kMaxRegionDepth = 512;
constexpr int kMaxCallDepth = 4096;

class Parser {
 public:
  explicit Parser(std::string_view text) : in_(text) {}

  Kernel read() {
    read_version();
    while (in_.peek() == '#') read_placement_alias();
    Kernel kernel;
    read_kernel(kernel);
    while (!in_.at_end()) read_frame();
    check(kernel);
    for (const FrameUse& use : frame_uses_) *use.location = find_frame(use.label, use.place).frame;
    return kernel;
  }

 private:
  struct Definition {
    Place place;
    std::string label;
    std::string name;
    Type type;
  };
  struct Placement {
    std::optional<Layout> layout;  // else the offsets of a shared tile
    LinearMap offsets;
  };
  struct FrameUse {
    Location* location;
    std::string label;  // empty for none
    Place place;
  };
  struct KnownFrame {
    Location frame;
    int depth = 0;
  };

  void read_version() {
    in_.skip_blank_lines();
    if (!in_.accept("tilewire") || !in_.accept('-') || !in_.accept("ir")) {
      in_.fail_expecting("a first line such as \"tilewire-ir 1\"");
    }
    const Place place = in_.place();
    if (const std::int64_t version = in_.integer(); version != kTextVersion) {
      Scanner::fail(
          place, format("this is version {} of the text form, and only version {} is read", version,
                        kTextVersion));
    }
    in_.end_line();
  }

  int read_int() { return static_cast<int>(in_.integer(INT_MIN, INT_MAX)); }

  // ---- Types

  LinearMap read_map(std::string_view keyword) {
    in_.expect(keyword);
    in_.expect('=');
    const Place place = in_.place();
    const std::vector<std::int64_t> images = in_.integers(0, UINT32_MAX);
    if (images.size() >= 32) Scanner::fail(place, "a linear map has at most 31 entries");
    return {images.begin(), images.end()};
  }

  Placement read_placement() {
    const Place place = in_.place();
    if (in_.accept('#')) {
      const std::int64_t number = in_.integer(0);
      const auto found = placements_.find(number);
      if (found == placements_.end()) Scanner::fail(place, format("#{} is not defined", number));
      return found->second;
    }
    Placement placement;
    in_.expect('<');
    if (in_.peek() == 'o') {
      placement.offsets = read_map("offsets");
    } else {
      placement.layout = Layout{read_map("registers"), read_map("threads")};
    }
    in_.expect('>');
    return placement;
  }

  void read_placement_alias() {
    const Place place = in_.place();
    in_.expect('#');
    const std::int64_t number = in_.integer(0);
    in_.expect('=');
    if (!placements_.emplace(number, read_placement()).second) {
      Scanner::fail(place, format("#{} is defined twice", number));
    }
    in_.end_line();
  }

  DType read_dtype() {
    const Place place = in_.place();
    const std::string_view word = in_.word("a type");
    const std::optional<DType> dtype = dtype_named(word);
    if (!dtype) Scanner::fail(place, format("there is no type named {}", word));
    return *dtype;
  }

  Shape read_shape() {
    Shape shape;
    const Place place = in_.place();
    if (!in_.accept('[')) return shape;
    do {
      shape.push_back(in_.integer(1, kMaxTileElements));
      if (std::ssize(shape) > kMaxRank || element_count(shape) > kMaxTileElements) {
        Scanner::fail(place, format("a tile has at most {} axes and {} elements", kMaxRank,
                                    kMaxTileElements));
      }
    } while (in_.accept('x'));
    in_.expect(']');
    return shape;
  }

  Type read_array_type(Type::Kind kind) {
    in_.expect('<');
    const DType dtype = read_dtype();
    in_.expect(',');
    Type type = Type::array(dtype, static_cast<int>(in_.integer(0, kMaxRank)));
    type.kind = kind;
    if (in_.accept(',')) type.index_dtype = read_dtype();
    in_.expect('>');
    return type;
  }

  Type read_team_type() {
    in_.expect('<');
    const auto members = static_cast<int>(in_.integer(1, kMaxMembers));
    in_.expect('>');
    return Type::team(members);
  }

  Type read_type() {
    if (in_.accept("channel")) return Type::channel();
    if (in_.accept("team")) return read_team_type();
    if (in_.accept("array")) return read_array_type(Type::Kind::array);
    if (in_.accept("list")) return read_array_type(Type::Kind::list);
    const bool is_shared = in_.accept("shared");
    const DType dtype = read_dtype();
    Type type = Type::tile(dtype, read_shape());
    if (!is_shared && in_.peek() != '#' && in_.peek() != '<') return type;

    const Place place = in_.place();
    const Placement placement = read_placement();
    if (is_shared == placement.layout.has_value()) {
      Scanner::fail(place, "a shared tile has offsets, and any other has registers and threads");
    }
    if (is_shared) return Type::shared(dtype, type.shape, placement.offsets);
    type.layout = placement.layout;
    return type;
  }

  // ---- Values

  std::string read_suffix() { return in_.accept('.') ? format(".{}", in_.integer(0)) : ""; }

  Definition read_value_label() {
    Definition value{in_.place()};
    if (!in_.accept('%')) in_.fail_expecting("a value, such as %x");
    if (in_.at_digit()) {
      value.label = format("%{}", in_.integer());
    } else {
      value.name = in_.name();
      value.label = "%" + spell_name(value.name) + read_suffix();
    }
    return value;
  }

  Definition read_definition() {
    Definition value = read_value_label();
    in_.expect(':');
    value.type = read_type();
    return value;
  }

  std::vector<Definition> read_definitions() {
    std::vector<Definition> values{read_definition()};
    while (in_.accept(',')) values.push_back(read_definition());
    return values;
  }

  /// Whether a use is in the scope of its definition is left to the verifier.
  void bind(const Definition& definition, Value* value) {
    value->name = definition.name;
    if (!values_.emplace(definition.label, value).second) {
      Scanner::fail(definition.place, format("{} is defined twice", definition.label));
    }
  }

  Value* read_operand() {
    const Definition operand = read_value_label();
    const auto found = values_.find(operand.label);
    if (found == values_.end()) {
      Scanner::fail(operand.place, format("{} is not defined yet", operand.label));
    }
    return found->second;
  }

  // ---- Source locations

  std::string read_frame_label() {
    if (!in_.accept('@')) in_.fail_expecting("a frame, such as @12");
    const int line = read_int();
    return format("@{}{}", line, read_suffix());
  }

  /// Until the kernel is verified its locations are places in this text, for the verifier to blame.
  void read_location(Location& location, Place owner) {
    location = std::make_shared<Frame>(Frame{.line = owner.line, .column = owner.column});
    const Place place = in_.place();
    frame_uses_.push_back({&location, in_.peek() == '@' ? read_frame_label() : "", place});
  }

  KnownFrame find_frame(const std::string& label, Place place) const {
    if (label.empty()) return {};
    const auto found = frames_.find(label);
    if (found == frames_.end()) Scanner::fail(place, format("{} is not defined", label));
    return found->second;
  }

  void read_frame() {
    const Place place = in_.place();
    const std::string label = read_frame_label();
    in_.expect('=');
    Frame frame{in_.string()};
    frame.line = read_int();
    in_.expect(':');
    frame.column = read_int();
    in_.expect('-');
    frame.last_line = read_int();
    in_.expect(':');
    frame.end_column = read_int();
    in_.expect("in");
    frame.function = in_.name();
    const KnownFrame caller = find_frame(in_.accept("from") ? read_frame_label() : "", place);
    if (caller.depth == kMaxCallDepth) {
      Scanner::fail(place, format("calls nest at most {} deep", kMaxCallDepth));
    }
    frame.caller = caller.frame;
    if (!frames_.emplace(label, KnownFrame{std::make_shared<Frame>(frame), caller.depth + 1})
             .second) {
      Scanner::fail(place, format("{} is defined twice", label));
    }
    in_.end_line();
  }

  // ---- Operations

  AttrValue read_attribute_value(const AttrInfo& about) {
    if (about.kind == AttrKind::flag) return std::int64_t{1};
    in_.expect('=');
    if (about.kind == AttrKind::integer) return in_.integer();
    if (about.kind == AttrKind::integers) return in_.integers();
    if (about.kind == AttrKind::text) return in_.string();
    if (about.kind == AttrKind::number) {
      return std::visit([](auto number) { return AttrValue{number}; }, in_.number());
    }
    for (std::int64_t choice = 0; choice < std::ssize(about.choices); ++choice) {
      if (in_.accept(about.choices[choice])) return choice;
    }
    in_.fail_expecting("one of " + join(about.choices));
  }

  Attributes read_attributes(const OpInfo& op) {
    Attributes attributes;
    std::vector<Attr> unused = op.attributes;
    while (in_.at_word()) {
      const Place place = in_.place();
      const std::string_view word = in_.word("an attribute");
      const auto found = std::find_if(unused.begin(), unused.end(),
                                      [&](Attr attr) { return info(attr).name == word; });
      if (found == unused.end()) {
        const auto names = join(op.attributes, ", ", [](Attr attr) { return info(attr).name; });
        Scanner::fail(place, format("{} cannot take {} here: its attributes, once each, are [{}]",
                                    op.name, word, names));
      }
      attributes.set({*found, read_attribute_value(info(*found))});
      unused.erase(found);
    }
    return attributes;
  }

  void read_ops(Region& region, int depth) {
    if (depth > kMaxRegionDepth) {
      Scanner::fail(in_.place(), format("regions nest at most {} deep", kMaxRegionDepth));
    }
    in_.expect('{');
    in_.end_line();
    while (!in_.accept('}')) read_op(region, depth);
  }

  void read_region(Region& region, int depth) {
    if (in_.accept('(')) {
      for (const Definition& argument : read_definitions()) {
        bind(argument, region.add_argument(argument.type));
      }
      in_.expect(')');
    }
    read_ops(region, depth);
  }

  void read_op(Region& region, int depth) {
    std::vector<Definition> results;
    if (in_.peek() == '%') {
      results = read_definitions();
      in_.expect('=');
    }
    const Place place = in_.place();
    const std::string_view word =
        in_.word(results.empty() ? "an operation or \"}\"" : "an operation");
    const std::optional<OpCode> code = op_named(word);
    if (!code) Scanner::fail(place, format("there is no operation named {}", word));

    Op& op = Cursor::at_end(region).add(*code);
    if (in_.peek() == '%') {
      do op.operands.push_back(read_operand());
      while (in_.accept(','));
    }
    op.attrs = read_attributes(info(*code));
    read_location(op.location, place);
    if (in_.peek() == '(' || in_.peek() == '{') {
      do read_region(op.add_region(), depth + 1);
      while (in_.accept(*code == OpCode::if_ ? "else" : "and"));
    }
    for (const Definition& result : results) bind(result, op.add_result(result.type));
    in_.end_line();
  }

  // ---- The kernel

  std::uint32_t read_axes(std::string_view fact) {
    if (!in_.accept(fact)) return 0;
    in_.expect('=');
    std::uint32_t mask = 0;
    for (const std::int64_t axis : in_.integers(0, kMaxRank - 1)) mask |= 1U << axis;
    return mask;
  }

  Alias read_alias() {
    if (!in_.accept("alias_group")) return {};
    in_.expect('=');
    return {static_cast<int>(in_.integer(1, INT_MAX)), in_.accept("identical")};
  }

  void read_hint(std::string_view hint, int& value) {
    if (!in_.accept(hint)) return;
    in_.expect('=');
    value = read_int();
  }

  void read_kernel(Kernel& kernel) {
    const Place place = in_.place();
    in_.expect("kernel");
    kernel.name = in_.name();
    in_.expect('(');
    in_.skip_blank_lines();
    while (!in_.accept(')')) {
      const Definition parameter = read_definition();
      const ArrayFacts facts{in_.accept("aligned"), read_axes("unit_strides"),
                             read_axes("aligned_strides"), in_.accept("restrict")};
      bind(parameter, kernel.add_parameter(parameter.type, parameter.name, facts));
      kernel.aliasing.push_back(read_alias());
      if (in_.peek() != ')') in_.expect(',');
      in_.skip_blank_lines();
    }
    if (std::ranges::none_of(kernel.aliasing, &Alias::group)) kernel.aliasing.clear();
    read_hint("n_pes", kernel.n_pes);
    read_hint("num_ctas", kernel.hints.num_ctas);
    read_hint("occupancy", kernel.hints.occupancy);
    read_hint("num_worker_warps", kernel.hints.num_worker_warps);
    read_hint("opt_level", kernel.hints.opt_level);
    kernel.hints.cooperative = in_.accept("cooperative");
    kernel.hints.maps_in_shared = in_.accept("maps_in_shared");
    read_location(kernel.location, place);
    read_ops(*kernel.body, 0);
    in_.end_line();
  }

  static void check(const Kernel& kernel) {
    try {
      verify(kernel);
    } catch (const Error& error) {
      const Frame& blamed = error.location() ? *error.location() : *kernel.location;
      Scanner::fail({blamed.line, blamed.column}, error.what());
    }
  }

  Scanner in_;
  std::unordered_map<std::string, Value*> values_;
  std::unordered_map<std::int64_t, Placement> placements_;
  std::unordered_map<std::string, KnownFrame> frames_;
  std::vector<FrameUse> frame_uses_;
};

}  // namespace

Kernel parse(std::string_view text) { return Parser(text).read(); }

}  // namespace tilewire::ir
