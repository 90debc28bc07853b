#include "cuda/analysis/access_layouts.h"
#include "cuda/analysis/element_bits.h"
#include "cuda/emit/access.h"

// Arrays, and the loads and stores of tiles that threads make themselves.
namespace tilewire::cuda {
namespace {

using namespace ir;

/// The coordinates of the elements that `map` gives for `variable`.
std::string coordinates(const Shape& shape, const LinearMap& map, std::string_view variable) {
  std::vector<std::string> along;
  for (std::size_t axis = 0; axis < shape.size(); ++axis)
    along.push_back(applied(compose(coordinate_map(shape, axis), map), variable));
  return join(along);
}

void open_window(Emitter& out, const Op& op, const std::string& name, const Shape& shape,
                 const Layout& layout) {
  out.code.line("{} window({}, {{{}}}, {{{}}});", window_type(out, op, shape), name,
                origin(out, op), coordinates(shape, layout.threads, "thread"));
  const std::uint32_t unit_strides = out.alignment.facts(op.operands[0]).unit_strides;
  for (std::size_t axis = 0; out.recomputes_addresses && axis < shape.size(); ++axis) {
    if (shape[axis] > 1 && (unit_strides >> axis & 1U) == 0)
      out.code.line("window.strides[{0}] = opaque(window.strides[{0}]);", axis);
  }
}

class TileAccess {
 public:
  TileAccess(Emitter& out, const Op& op)
      : out_(out),
        op_(op),
        tile_(passes::accessed_tile(op)),
        layout_(out.layout(tile_)),
        ordered_(op.attrs.flag(Attr::order)),
        checked_(!op.attrs.flag(Attr::unchecked)),
        axis_(out.alignment.contiguous_axis(op).value_or(0)),
        array_(out.at(op.operands[0])),
        all_(out.through_multicast(op.operands[0])) {
    const Shape& shape = tile_->type.shape;
    const int longest = out.alignment.row_alignment(op) / byte_width(tile_->type.dtype);
    if (longest > 1 && !ordered_)
      vector_ = vector_registers(layout_, axis_bits(shape, axis_), longest);
    firsts_ = identity_map(static_cast<int>(layout_.registers.size())) - vector_;
    const std::string at = coordinates(shape, compose(layout_.registers, firsts_), "i");
    each_ = out.loop("i", 1 << firsts_.size(), layout_);
    address_ = shape.empty() ? out.at(op.operands[0]) + ".data" : format("window.address({})", at);
    inside_ = shape.empty() || !checked_ ? "true" : format("window.contains({})", at);
    if (ordered_) order_ = "<" + ordering(out, op) + ">";
  }

  void run() {
    const bool loads = op_.code == OpCode::load;
    const std::string registers = loads ? out_.declare(tile_) : out_.registers(tile_);
    const auto move = [&](const std::string& array) {
      array_ = array;
      fence_aliases();
      loads ? load(registers) : store(registers);
      fence_aliases();
    };
    if (ordered_ || tile_->type.shape.empty()) link_ = out_.link;
    link_ == out_.link ? move(array_) : route_tile(out_, op_, registers, move);
  }

 private:
  /// The multicast address is another name for the memory, and only a fence orders two names.
  void fence_aliases() {
    if (!all_.empty()) out_.code.line("{}fence();", all_);
  }

  void load(const std::string& registers) {
    Code& code = out_.code;
    if (vector_.empty()) {
      open("true");
      const std::string guard = both(ordered_ ? Emitter::owns(layout_) : "true", inside_);
      code.line("{} {}[i] = {} ? {}load{}({}) : {};", each_, registers, guard, all_ + link_, order_,
                address_, padding(op_));
      return code.close();
    }
    // The two paths meet on whole vectors. Unpacking in each would make it wait for its loads.
    const int bytes = vector_bytes();
    open("true");
    code.line("Bits<{}> vectors[{}];", bytes, 1 << firsts_.size());
    move_vectors(format("vectors[i] = {} ? {}({}) : filled<{}>({})", inside_, vector_call("load"),
                        address_, bytes, padding(op_)),
                 format("vectors[i] = {}load_part<{}>({}, {}, {})", all_, bytes, address_,
                        elements_inside(), padding(op_)));
    code.line("{} unpack<{}>({}, {}, vectors[i]);", each_, join(vector_), registers,
              applied(firsts_, "i"));
    code.close();
  }

  void store(const std::string& registers) {
    open(both(Emitter::owns(layout_), out_.may_write(op_.operands[0])));
    if (vector_.empty()) {
      out_.code.line("{} if ({}) {}store{}({}, {}[i]);", each_, inside_, all_ + link_, order_,
                     address_, registers);
    } else {
      const std::string vector =
          format("pack<{}>({}, {})", join(vector_), registers, applied(firsts_, "i"));
      move_vectors(format("if ({}) {}({}, {})", inside_, vector_call("store"), address_, vector),
                   format("{}store_part({}, {}, {})", all_, address_, elements_inside(), vector));
    }
    out_.code.close();
  }

  [[nodiscard]] int vector_bytes() const { return byte_width(tile_->type.dtype) << vector_.size(); }

  /// The function that does `verb`, "load" or "store", for a whole vector.
  [[nodiscard]] std::string vector_call(std::string_view verb) const {
    if (!all_.empty()) return format("{}{}_vector<{}>", all_, verb, vector_bytes());
    if (op_.attrs.get(Attr::latency) >= kStreamingLatency && vector_bytes() == 16)
      return format("{}_streaming", verb);
    return format("{}_global<{}>", verb, vector_bytes());
  }

  void open(const std::string& guard) {
    out_.code.open_if(guard);
    if (!tile_->type.shape.empty()) open_window(out_, op_, array_, tile_->type.shape, layout_);
  }

  [[nodiscard]] LinearMap along_axis(const LinearMap& registers) const {
    return compose(coordinate_map(tile_->type.shape, axis_), registers);
  }

  [[nodiscard]] std::string elements_inside() const {
    return format("{} ? window.room[{}] - {} : 0", inside_, axis_,
                  applied(along_axis(compose(layout_.registers, firsts_)), "i"));
  }

  void move_vectors(const std::string& whole, const std::string& cut) {
    Code& code = out_.code;
    if (!checked_ || op_.attrs.flag(Attr::whole_vectors)) return code.line("{} {};", each_, whole);
    code.open("if (window.has_whole_vectors({}, {}, {}))", axis_, 1 << vector_.size(),
              reach(along_axis(layout_.registers)) + 1);
    code.line("{} {};", each_, whole);
    code.otherwise();
    code.line("{} {};", each_, cut);
    code.close();
  }

  Emitter& out_;
  const Op& op_;
  const Value* tile_;
  Layout layout_;
  bool ordered_;
  bool checked_;
  std::size_t axis_;
  std::string array_;
  std::string all_;
  std::string link_;
  LinearMap vector_;  // the register bits within a vector
  LinearMap firsts_;  // and those that choose one
  // The parts of a loop over vectors:
  std::string each_;
  std::string address_;
  std::string inside_;
  std::string order_;
};

void async_copy(Emitter& out, const Op& op) {
  const Value* buffer = op.operands[op.operands.size() - 2];
  const Shape& shape = buffer->type.shape;
  const auto axis = op.attrs.get<std::size_t>(Attr::axis);
  const int element = byte_width(buffer->type.dtype);
  const int vector = 16 / element;
  const Layout layout =
      copying_layout(buffer->type, axis_bits(shape, axis), log2_of(out.role_threads()));
  const LinearMap pieces = entries(layout.registers, log2_of(vector));
  const std::string at = coordinates(shape, pieces, "i");
  const std::string along = applied(compose(coordinate_map(shape, axis), pieces), "i");

  Code& code = out.code;
  code.open_if(Emitter::owns(layout));
  open_window(out, op, out.at(op.operands[0]), shape, layout);
  code.line("const u32 own = {};",
            applied(compose(buffer->type.offsets, layout.threads), "thread"));
  // A producer has few registers, and unrolling would keep every piece's address in one.
  code.open("{}", counting("i", 1 << pieces.size(), pieces.size() <= 2));
  code.line("const bool inside = window.contains({});", at);
  code.line(
      "const u32 elements = inside ? op::min<false, false, i64>(window.room[{}] - {}, {}) : 0;",
      axis, along, vector);
  code.line("copy_async({} + (own ^ {}), inside ? window.address({}) : {}.data, elements * {});",
            out.at(buffer), applied(compose(buffer->type.offsets, pieces), "i"), at,
            out.at(op.operands[0]), element);
  code.close();
  code.close();
}

}  // namespace

std::string padding(const Op& load) {
  const char* bits = nullptr;
  switch (load.attrs.get<Padding>(Attr::padding)) {
    case Padding::neg_zero: bits = "0x80000000U"; break;
    case Padding::nan: bits = "0x7fc00000U"; break;
    case Padding::pos_inf: bits = "0x7f800000U"; break;
    case Padding::neg_inf: bits = "0xff800000U"; break;
    default: return type_name(load.result()->type) + "{}";
  }
  return format("convert<{}>(bit_cast<float>({}))", type_name(load.result()->type), bits);
}

bool emit_global_access(Emitter& out, const Op& op) {
  const auto operand = [&](std::size_t i) { return out.at(op.operands[i]); };
  const auto axis = op.attrs.get(Attr::axis);
  switch (op.code) {
    case OpCode::extent: out.define(op.result(), format("{}.shape[{}]", operand(0), axis)); break;
    case OpCode::stride: out.define(op.result(), format("{}.strides[{}]", operand(0), axis)); break;
    case OpCode::slice:
      out.define(op.result(),
                 format("{}.slice({}, {}, {})", operand(0), axis, operand(1), operand(2)));
      break;
    case OpCode::raw_memory: out.define(op.result(), operand(0) + ".raw_memory()"); break;
    case OpCode::strided_view:
      out.define(op.result(),
                 format("{}.strided_view<{}, {}>({})", operand(0), op.result()->type.rank,
                        type_name(Type::scalar(op.result()->type.index_dtype)),
                        out.list({op.operands.begin() + 1, op.operands.end()})));
      break;
    case OpCode::misalignment: out.define(op.result(), operand(0) + ".misalignment()"); break;
    case OpCode::list_length: out.define(op.result(), operand(0) + ".length"); break;
    case OpCode::list_item:
      out.code.open("if (!{}.has({}))", operand(0), operand(1));
      fail_check(out, op, "the index is outside the list");
      out.code.close();
      out.define(op.result(), format("{}.item<{}>({})", operand(0),
                                     out.alignment.facts(op.result()).unit_strides, operand(1)));
      break;
    case OpCode::load:
    case OpCode::store: TileAccess(out, op).run(); break;
    case OpCode::async_copy: async_copy(out, op); break;
    default: return false;
  }
  return true;
}

}  // namespace tilewire::cuda
