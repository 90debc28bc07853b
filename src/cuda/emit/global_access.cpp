#include "cuda/access_layouts.h"
#include "cuda/element_bits.h"
#include "cuda/emit/emitter.h"

// Arrays, and the accesses to them that threads make themselves.
namespace tilewire::cuda {
namespace {

using namespace ir;

std::string ordering(const Emitter& out, const Op& op) {
  return format("Order::{}, {}", choice(op, Attr::order),
                out.scope(op.attrs.get<Scope>(Attr::scope)));
}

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

/// The coordinates of the elements that `map` gives for `variable`.
std::string coordinates(const Shape& shape, const LinearMap& map, std::string_view variable) {
  std::vector<std::string> along;
  for (std::size_t axis = 0; axis < shape.size(); ++axis)
    along.push_back(applied(compose(coordinate_map(shape, axis), map), variable));
  return join(along);
}

std::string origin(const Emitter& out, const Op& op) {
  const auto first = op.operands.begin() + 1;
  return out.list(Values(first, first + op.operands[0]->type.rank));
}

void open_window(Emitter& out, const Op& op, const Shape& shape, const Layout& layout) {
  const Type& array = op.operands[0]->type;
  out.code.line("const Window<{}, {}, {}> window({}, {{{}}}, {{{}}});", type_name(array.dtype),
                array.rank, type_name(array.index_dtype), out.at(op.operands[0]), origin(out, op),
                coordinates(shape, layout.threads, "thread"));
}

class TileAccess {
 public:
  TileAccess(Emitter& out, const Op& op)
      : out_(out),
        op_(op),
        tile_(passes::accessed_tile(op)),
        layout_(out.layout(tile_)),
        loads_(op.code == OpCode::load),
        ordered_(op.attrs.flag(Attr::order)),
        order_(ordered_ ? "<" + ordering(out, op) + ">" : "") {}

  void run() {
    Code& code = out_.code;
    registers_ = loads_ ? out_.declare(tile_) : out_.registers(tile_);
    if (loads_) code.line("{} {} = {};", out_.each_register(tile_), out_.at(tile_), padding(op_));
    const std::string guard = loads_ && !ordered_ ? "true" : Emitter::owns(layout_);
    code.open_if(loads_ ? guard : both(guard, out_.may_write(op_.operands[0])));
    if (tile_->type.shape.empty()) {
      code.line("{};", one_element(out_.at(op_.operands[0]) + ".data", "0"));
    } else {
      open_window(out_, op_, tile_->type.shape, layout_);
      choose_width();
    }
    code.close();
  }

 private:
  void choose_width() {
    const Shape& shape = tile_->type.shape;
    const auto axis = out_.alignment.contiguous_axis(op_);
    const int longest = out_.alignment.row_alignment(op_) / byte_width(tile_->type.dtype);
    const LinearMap vector =
        axis && !ordered_ ? vector_registers(layout_, shape, *axis, longest) : LinearMap{};
    if (!axis || vector.empty() || op_.attrs.flag(Attr::unchecked)) return move(vector);
    const std::uint32_t span = reach(compose(coordinate_map(shape, *axis), layout_.registers)) + 1;
    out_.code.open("if (window.has_whole_vectors({}, {}, {}))", *axis, 1 << vector.size(), span);
    move(vector);
    out_.code.otherwise();
    move({});
    out_.code.close();
  }

  void move(const LinearMap& vector) {
    const LinearMap firsts = identity_map(static_cast<int>(layout_.registers.size())) - vector;
    const std::string at = coordinates(tile_->type.shape, compose(layout_.registers, firsts), "i");
    const std::string address = format("window.address({})", at);
    const std::string first = applied(firsts, "i");
    std::string statement = one_element(address, first);
    if (!vector.empty() && loads_) {
      statement = format("unpack<{}>({}, {}, load_global<{}>({}))", join(vector), registers_, first,
                         byte_width(tile_->type.dtype) << vector.size(), address);
    } else if (!vector.empty()) {
      statement =
          format("store_global({}, pack<{}>({}, {}))", address, join(vector), registers_, first);
    }
    out_.code.line("{} {}{};", out_.loop("i", 1 << firsts.size(), layout_),
                   op_.attrs.flag(Attr::unchecked) ? "" : format("if (window.contains({})) ", at),
                   statement);
  }

  [[nodiscard]] std::string one_element(const std::string& address,
                                        const std::string& index) const {
    if (loads_) return format("{}[{}] = load{}({})", registers_, index, order_, address);
    return format("store{}({}, {}[{}])", order_, address, registers_, index);
  }

  Emitter& out_;
  const Op& op_;
  const Value* tile_;
  Layout layout_;
  bool loads_;
  bool ordered_;
  std::string order_;
  std::string registers_;
};

std::string atomic_name(const Op& op) {
  const DType dtype = op.result()->type.dtype;
  const std::string name(choice(op, Attr::combine));
  switch (op.attrs.get<Combine>(Attr::combine)) {
    case Combine::set: return "exchange";
    case Combine::min:
    case Combine::max: return name + (is_signed_integer(dtype) ? "_signed" : "_unsigned");
    case Combine::add:
      return !is_float(dtype)         ? "add"
             : byte_width(dtype) == 2 ? "add_" + type_name(dtype)
                                      : "add_float";
    default: return "bit_" + name;
  }
}

/// A gather, a scatter or an atomic.
void indexed_access(Emitter& out, const Op& op) {
  const std::string array = out.at(op.operands[0]);
  const std::size_t mask = op.operands[0]->type.rank + 1;
  const Value* operand = op.operands[mask + 1];
  const std::string address = format("{}.address({})", array, origin(out, op));
  std::string guard = out.at(op.operands[mask]);
  if (!op.attrs.flag(Attr::unchecked))
    guard = both(guard, format("{}.contains({})", array, origin(out, op)));
  if (op.has(kWrites))
    guard = both(both(Emitter::owns(out.layout(operand)), out.may_write(op.operands[0])), guard);
  if (op.code == OpCode::scatter) {
    return out.code.line("{} if ({}) store({}, {});", out.each_register(operand), guard, address,
                         out.at(operand));
  }
  std::string access = format("load({})", address);
  if (op.has(kWrites)) out.include("atomic.cuh");
  if (op.code == OpCode::atomic) {
    access = format("atomic<Atomic::{}, {}>({}, {})", atomic_name(op), ordering(out, op), address,
                    out.at(operand));
  } else if (op.code == OpCode::atomic_cas) {
    access = format("compare_and_swap<{}>({}, {}, {})", ordering(out, op), address, out.at(operand),
                    out.at(op.operands.back()));
  }
  out.define_each(op.result(), format("{} ? {} : {}", guard, access, out.at(operand)));
}

void async_copy(Emitter& out, const Op& op) {
  const Value* buffer = op.operands[op.operands.size() - 2];
  const Shape& shape = buffer->type.shape;
  const auto axis = op.attrs.get<std::size_t>(Attr::axis);
  const int element = byte_width(buffer->type.dtype);
  const int vector = 16 / element;
  // A small tile leaves threads idle, since a piece cannot be shorter than 16 bytes.
  const int thread_bits =
      std::min(log2_of(out.role_threads()), log2_of(buffer->type.size() / vector));
  const Layout layout = blocked_layout(shape, axis, vector, thread_bits);
  const LinearMap pieces = entries(layout.registers, log2_of(vector));
  const std::string at = coordinates(shape, pieces, "i");
  const std::string along = applied(compose(coordinate_map(shape, axis), pieces), "i");

  Code& code = out.code;
  code.open("if (thread < {})", 1 << thread_bits);
  open_window(out, op, shape, layout);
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
    case OpCode::list_length: out.define(op.result(), operand(0) + ".length"); break;
    case OpCode::list_item:
      out.define(op.result(), format("{}.item<{}>({})", operand(0),
                                     out.alignment.facts(op.result()).unit_strides, operand(1)));
      break;
    case OpCode::load:
    case OpCode::store: TileAccess(out, op).run(); break;
    case OpCode::gather:
    case OpCode::scatter:
    case OpCode::atomic:
    case OpCode::atomic_cas: indexed_access(out, op); break;
    case OpCode::async_copy: async_copy(out, op); break;
    default: return false;
  }
  return true;
}

}  // namespace tilewire::cuda
