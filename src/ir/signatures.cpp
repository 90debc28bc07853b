#include "ir/signatures.h"

#include <algorithm>
#include <numeric>

#include "ir/gpu_signatures.h"
#include "support/format.h"

namespace tilewire::ir {
namespace {

bool is_plain_float(DType t) { return is_float(t) && !is_restricted_float(t); }
bool is_arithmetic(DType t) { return is_integer(t) || is_plain_float(t); }
bool is_bitwise(DType t) { return is_integer(t) || t == DType::bool_; }
bool is_comparable(DType t) { return is_arithmetic(t) || t == DType::bool_; }
bool is_word(DType t) { return is_integer(t) && bit_width(t) >= 32; }

/// One method for each rule that ops.def names. Most work out the whole signature from a few of
/// the types, and compare.
class Rules : public GpuRules {
 public:
  Rules(const Op& op, int members) : GpuRules(op), members_(members) {}

  void constant() {
    const Type type = result_tile();
    signature({}, {type});
    const auto& entries = op_.attrs.entries();
    const bool real = !entries.empty() && std::holds_alternative<double>(entries[0].value);
    expect(real == is_float(type.dtype), "a value of the result's kind");
  }
  void undefined() { signature({}, {result()}); }
  void iota() { signature({}, {result_tile().with_dtype(DType::int32)}); }
  void grid_query() {
    axis(3);
    signature({}, {kInt});
  }

  void arithmetic_unary() { uniform(1, is_arithmetic); }
  void bitwise_unary() { uniform(1, is_bitwise); }
  void float_unary() { uniform(1, is_plain_float); }
  void arithmetic_binary() { uniform(2, is_arithmetic); }
  void float_binary() { uniform(2, is_plain_float); }
  void integer_binary() { uniform(2, is_integer); }
  void bitwise_binary() { uniform(2, is_bitwise); }
  void float_ternary() { uniform(3, is_plain_float); }
  void float_test() {
    const Type x = tile(0, is_float);
    signature({x}, {x.with_dtype(DType::bool_)});
  }
  void integer_power() {
    const Type x = tile(0, is_plain_float);
    signature({x, x.with_dtype(DType::int32)}, {x});
  }
  void comparison() {
    const Type x = tile(0, is_comparable);
    signature({x, x}, {x.with_dtype(DType::bool_)});
  }
  void selection() {
    const Type x = tile(1);
    signature({x.with_dtype(DType::bool_), x, x}, {x});
  }
  void conversion() { signature({tile(0)}, {tile(0).with_dtype(result_tile().dtype)}); }
  void reinterpretation() {
    conversion();
    expect(byte_width(in_[0].dtype) == byte_width(out_[0].dtype), "equal widths");
    refuse_bool();
  }
  void assumption() {
    uniform(1, is_integer);
    expect(op_.attrs.get(Attr::divisor) > 0, "a positive divisor");
  }

  void reshape() {
    reshaping();
    expect(in_[0].size() == out_[0].size(), "as many elements as the operand");
  }
  void broadcast() {
    reshaping();
    expect(
        std::equal(in_[0].shape.begin(), in_[0].shape.end(), out_[0].shape.begin(),
                   out_[0].shape.end(), [](auto from, auto to) { return from == 1 || from == to; }),
        "the operand's rank, with only extents of 1 stretched");
  }
  void permute() {
    const Type x = tile(0);
    const auto axes = op_.attrs.integers(Attr::axes);
    std::vector<std::int64_t> all(x.shape.size());
    std::iota(all.begin(), all.end(), 0);
    expect(std::is_permutation(axes.begin(), axes.end(), all.begin(), all.end()), "each axis once");
    Shape shape;
    for (const auto from : axes) shape.push_back(x.shape[from]);
    signature({x}, {Type::tile(x.dtype, shape)});
  }
  void cat() {
    const Type x = tile(0);
    Type joined = x;
    joined.shape[axis(x.shape.size())] *= 2;
    signature({x, x}, {joined});
  }
  void extract() {
    const Type part = result_tile();
    signature(sub_tile_operands(part), {part});
  }
  void insert() {
    const Type part = tile(in_.size() - 1);
    signature(append(sub_tile_operands(part), 1, part), {in_[0]});
  }
  void repack() {
    const Type x = tile(0);
    const DType dtype = result_tile().dtype;
    const std::int64_t bits = x.size() * bit_width(x.dtype);
    signature({Type::tile(x.dtype, {x.size()})}, {Type::tile(dtype, {bits / bit_width(dtype)})});
    refuse_bool();
  }

  void reduce() {
    combiner();
    if (op_.attrs.flag(Attr::bits)) {
      expect(op_.operands[0]->type.layout.has_value(), "a layout");
      return;
    }
    Types reduced = in_;
    const auto gone = static_cast<std::ptrdiff_t>(axis(in_[0].shape.size()));
    for (Type& type : reduced) type.shape.erase(type.shape.begin() + gone);
    signature(in_, reduced, 1);
  }
  void scan() {
    combiner();
    axis(in_[0].shape.size());
    signature(in_, in_, 1);
  }

  void mma() { product({tile(0), tile(1), tile(2)}); }

  void array_query() {
    axis(array().rank);
    signature({array()}, {index()});
  }
  void slice() {
    axis(array().rank);
    signature({array(), index(), index()}, {array()});
  }
  void raw_memory() { signature({array()}, {Type::array(array().dtype, 1, DType::int64)}); }
  void strided_view() {
    expect(out_.size() == 1 && out_[0].is_array(), "an array as its result");
    const Type view = Type::array(array().dtype, out_[0].rank, out_[0].index_dtype);
    signature(append({array()}, 2 * view.rank, Type::scalar(view.index_dtype)), {view});
  }
  void multimem() { signature({array(), Type::scalar(DType::int64)}, {array()}); }
  void misalignment() { signature({array()}, {kInt}); }
  void list_length() { signature({list()}, {kInt}); }
  void list_item() {
    signature({list(), kInt}, {Type::array(list().dtype, list().rank, list().index_dtype)});
  }

  void load() { signature(element(), {window(result_tile())}); }
  void store() { signature(append(element(), 1, window(tile(in_.size() - 1))), {}); }
  void copy() {
    Types operands = element();
    const Types source = element(operands.size());
    expect(source[0].dtype == array().dtype && source[0].rank == array().rank, "like arrays");
    const Shape shape = op_.attrs.integers(Attr::shape);
    expect(std::ssize(shape) == array().rank && is_tile_shape(shape), "the shape of a tile");
    operands.insert(operands.end(), source.begin(), source.end());
    signature(operands, {});
  }
  void gather() { scattered(1, 1); }
  void scatter() { scattered(1, 0); }
  void atomic() {
    const auto combine = op_.attrs.get<Combine>(Attr::combine);
    const DType dtype = array().dtype;
    const bool floats =
        combine == Combine::add || (combine == Combine::set && byte_width(dtype) > 2);
    expect(combine != Combine::mul && (is_word(dtype) || (floats && is_plain_float(dtype))),
           "a dtype that has this atomic");
    scattered(1, 1);
  }
  void atomic_cas() {
    expect(is_arithmetic(array().dtype) && byte_width(array().dtype) > 2, "32 or 64 bits");
    scattered(2, 1);
  }

  void print() {
    for (std::size_t i = 0; i < in_.size(); ++i) tile(i);
    signature(in_, {});
  }
  void assertion() { signature({tile(0).with_dtype(DType::bool_)}, {}); }

  void branch() {
    signature({Type::scalar(DType::bool_)}, out_, 2);
    region(0, {}, OpCode::yield);
    region(1, {}, OpCode::yield);
  }
  void counted_loop() {
    const Type counter = Type::scalar(tile(0, is_signed_integer).dtype);
    Types operands(3, counter);
    operands.insert(operands.end(), out_.begin(), out_.end());
    signature(operands, out_, 1);
    region(0, Types(operands.begin() + 2, operands.end()), OpCode::continue_);
  }
  void endless_loop() {
    signature(in_, out_, 1);
    region(0, in_, OpCode::continue_);
  }
  void terminator() {
    const Op* target = target_of(op_);
    if (target == nullptr) {
      expect(op_.code == OpCode::yield, "a loop around it");
      signature({}, {});
    } else if (target->code == OpCode::loop && op_.code == OpCode::continue_) {
      signature(types_of(target->operands), {});
    } else if (target->code == OpCode::reduce || target->code == OpCode::scan) {
      signature(scalars_of(types_of(target->operands)), {});
    } else {
      signature(types_of(target->results), {});
    }
  }

  void pe_query() { in_team({}, {kInt}); }
  void peer() { in_team({array(), kInt}, {array()}); }
  void multicast() { in_team({array()}, {array()}); }
  void signal() {
    expect(op_.attrs.get<Combine>(Attr::combine) <= Combine::set, "add or set");
    signature(append(element(), 1, flag()), {});
  }
  void flag_test() {
    expect(op_.attrs.get<Compare>(Attr::compare) < Compare::eq || !op_.attrs.flag(Attr::ordering),
           "no ordering for an equality");
  }
  void wait() {
    flag_test();
    signature(append(element(), 1, flag()), {flag()});
  }
  void wait_any() {
    flag_test();
    expect(array().rank == 1, "flags along one axis");
    signature({array(), flag()}, {kInt});
  }
  void test() {
    flag_test();
    signature(append(element(), 1, flag()), {Type::scalar(DType::bool_)});
  }
  void epoch() { signature({array()}, {kInt}); }

  void all_reduce() { in_team({combinable()}, {tile(0)}); }
  void pe_broadcast() { in_team({tile(0), kInt}, {tile(0)}); }
  void all_gather() { in_team({row_of(result_tile())}, {result_tile()}); }
  void reduce_scatter() { in_team({combinable()}, {row_of(tile(0))}); }
  void all_to_all() {
    row_of(tile(0));
    in_team({tile(0)}, {tile(0)});
  }

 private:
  static Types scalars_of(Types types) {
    for (Type& type : types) type.shape.clear();
    return types;
  }

  const Type& list() const { return operand(0, Type::Kind::list); }
  Type flag() const {
    expect(is_word(array().dtype), "flags of 32- or 64-bit integers");
    return Type::scalar(array().dtype);
  }
  Type combinable() const {
    const auto combine = op_.attrs.get<Combine>(Attr::combine);
    const bool bitwise = combine >= Combine::bit_and && combine <= Combine::bit_xor;
    expect(combine != Combine::set, "a way to combine");
    return tile(0, bitwise ? is_bitwise : is_arithmetic);
  }
  Type row_of(Type rows) const {
    expect(members_ > 0 && !rows.shape.empty() && rows.shape[0] == rows_for(members_),
           "a row for each member");
    rows.shape.erase(rows.shape.begin());
    return rows;
  }
  void uniform(std::size_t operands, DTypeTest allowed) const {
    const Type x = tile(0, allowed);
    signature(Types(operands, x), {x});
  }
  void reshaping() const { signature({tile(0)}, {result_tile().with_dtype(tile(0).dtype)}); }
  void refuse_bool() const {
    expect(in_[0].dtype != DType::bool_ && out_[0].dtype != DType::bool_, "no bool_");
  }

  Types sub_tile_operands(const Type& part) const {
    const Type whole = tile(0);
    expect(part.dtype == whole.dtype &&
               std::equal(part.shape.begin(), part.shape.end(), whole.shape.begin(),
                          whole.shape.end(), std::less_equal<>()),
           "a sub-tile that fits");
    return append({whole}, whole.shape.size(), kInt);
  }

  void scattered(std::size_t values, std::size_t results) const {
    const Types operands = indexed();
    const Type value = operands.back().with_dtype(array().dtype);
    signature(append(operands, values, value), Types(results, value));
  }

  void combiner() const {
    const Shape shape = tile(0).shape;
    for (std::size_t i = 0; i < in_.size(); ++i) expect(tile(i).shape == shape, "equal shapes");
    expect(op_.regions.size() == 1, "one region");
    Types arguments = scalars_of(in_);
    for (const Type& type : scalars_of(in_)) arguments.push_back(type);
    region(0, arguments, OpCode::yield);
    const auto single = [](const Type& type) { return type.is_tile() && type.size() == 1; };
    for (const auto& inner : op_.region().ops) {
      const bool scalar = std::ranges::all_of(types_of(inner->operands), single) &&
                          std::ranges::all_of(types_of(inner->results), single);
      const bool pure = inner->has(kPure) || inner->code == OpCode::yield;
      expect(scalar && pure && inner->regions.empty(), "only pure scalar operations in its region");
    }
  }

  int members_;
};

}  // namespace

void require(bool condition, const Op& op, std::string_view expectation) {
  if (condition) return;
  throw Error(ErrorKind::internal,
              format("invalid IR: `{}` needs {}", info(op.code).name, expectation), op.location);
}

void check_signature(const Op& op, int members) {
  static constexpr void (Rules::*kRules[])() = {
#define OP(code, name, rule, effects, attributes) &Rules::rule,
#include "ir/ops.def"
#undef OP
  };
  Rules rules(op, members);
  (rules.*kRules[static_cast<int>(op.code)])();
}

}  // namespace tilewire::ir
