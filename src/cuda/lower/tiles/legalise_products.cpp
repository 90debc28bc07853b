#include <algorithm>

#include "cuda/analysis/operand_axes.h"
#include "cuda/analysis/product_layouts.h"
#include "cuda/analysis/shared_layouts.h"
#include "cuda/lower/passes.h"
#include "cuda/lower/rewriting.h"
#include "passes/flow.h"
#include "support/format.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

class Legaliser {
 public:
  Legaliser(Op& product, const Plan& plan)
      : at_(Cursor::before(product)),
        plan_(plan),
        attrs_(product.attrs),
        unit_(unit_for(product.operands[0]->type, product.operands[2]->type, plan).op),
        is_in_loop_(passes::loop_around(product) != nullptr) {}

  Value* multiply(Value* a, Value* b, Value* acc) {
    if (acc->type.dtype == DType::float16) {
      return convert(multiply(a, b, convert(acc, DType::float32)), DType::float16);
    }
    // One row reuses no element of `b`, so that gains from shared memory only as a pipeline.
    if (unit_ == OpCode::scalar_mma && !is_in_loop_ && a->type.shape.size() == 2 &&
        a->type.shape[0] == 1 && b->type.shape[0] > 1 && is_float(acc->type.dtype)) {
      return weigh_rows(a, b, acc);
    }
    const bool eight_bit_floats = is_float(a->type.dtype) && byte_width(a->type.dtype) == 1;
    if (eight_bit_floats && unit_ == OpCode::warp_mma) {
      return multiply(convert(a, DType::float16), convert(b, DType::float16), acc);
    }
    // The tensor cores keep about 14 bits of a sum of 8-bit floats, so an exact product sums at
    // most 128 of them there, and adds that to the accumulator in float32.
    const bool in_pieces =
        eight_bit_floats && unit_ == OpCode::wgmma && !attrs_.flag(Attr::fast_accumulate);
    const std::size_t last = a->type.shape.size() - 1;
    if (in_pieces && a->type.shape[last] > 128) return split_depth(a, b, acc);
    if (tile_bytes(a->type) + tile_bytes(b->type) > plan_.max_operand_bytes)
      return split(a, b, acc);
    // A thread then holds two sums, so the second may be half of the first at most.
    constexpr int kMostRegisters = 64;
    if (in_pieces && acc->type.size() > std::int64_t{kMostRegisters} * plan_.threads &&
        plan_.threads > kWarpgroup)
      return split_sum(a, b, acc);
    if (!in_pieces) return at_.value(OpCode::mma, {a, b, acc}, acc->type, attrs_);
    Value* piece = at_.value(OpCode::mma, {a, b, at_.constant(acc->type, 0)}, acc->type, attrs_);
    return at_.value(OpCode::add, {acc, piece}, acc->type);
  }

 private:
  Value* weigh_rows(Value* weights, Value* rows, Value* acc) {
    const DType dtype = acc->type.dtype;
    const Type all = rows->type.with_dtype(dtype);
    const auto wide = [&](Value* x) { return x->type.dtype == dtype ? x : convert(x, dtype); };
    Value* column =
        at_.value(OpCode::reshape, {wide(weights)}, Type::tile(dtype, {all.shape[0], 1}));
    Value* terms =
        at_.value(OpCode::mul, {at_.value(OpCode::broadcast, {column}, all), wide(rows)}, all);
    Value* sums = reduce_along(at_, terms, 0, OpCode::add);
    return at_.value(OpCode::add, {acc, at_.value(OpCode::reshape, {sums}, acc->type)}, acc->type);
  }

  Value* split(Value* a, Value* b, Value* acc) {
    constexpr std::int64_t kShallowest = 32;  // keeps the unit that was chosen
    const std::size_t last = a->type.shape.size() - 1;
    return a->type.shape[last] > kShallowest ? split_depth(a, b, acc) : split_sum(a, b, acc);
  }

  Value* split_sum(Value* a, Value* b, Value* acc) {
    const std::size_t last = a->type.shape.size() - 1;
    const bool by_batch = last == 2 && acc->type.shape[0] > 1;
    const std::size_t axis = by_batch ? 0 : a->type.size() >= b->type.size() ? last - 1 : last;
    Values halves;
    for (const int which : {0, 1}) {
      Value* left = axis == last ? a : half(a, axis, which);
      Value* right = axis == last - 1 ? b : half(b, axis, which);
      halves.push_back(multiply(left, right, half(acc, axis, which)));
    }
    return at_.value(OpCode::cat, halves, acc->type, {{Attr::axis, axis}});
  }

  Value* split_depth(Value* a, Value* b, Value* acc) {
    const std::size_t last = a->type.shape.size() - 1;
    for (const int which : {0, 1}) {
      Value* left = half(a, last, which);
      acc = multiply(left, half(b, last - 1, which), acc);
    }
    return acc;
  }

  Value* half(Value* x, std::size_t axis, int which) {
    Type type = x->type;
    type.shape[axis] /= 2;
    // Half of a loaded tile is a smaller load, which can still go straight to shared memory.
    if (const auto loaded = loaded_along(x, static_cast<Axis>(axis))) {
      Cursor at = Cursor::before(*loaded->load);
      return load_part(at, x, static_cast<Axis>(axis), 2, which);
    }
    Values operands{x};
    for (std::size_t i = 0; i < type.shape.size(); ++i) {
      operands.push_back(at_.constant(Type::scalar(DType::int32), i == axis ? which : 0));
    }
    return at_.value(OpCode::extract, operands, type);
  }

  Value* convert(Value* x, DType dtype) {
    return at_.value(OpCode::convert, {x}, x->type.with_dtype(dtype));
  }

  Cursor at_;
  const Plan& plan_;
  Attributes attrs_;
  OpCode unit_;
  bool is_in_loop_;
};

/// A product is unrolled, and ptxas takes minutes and gigabytes over a larger one.
void check_size(const Op& product) {
  constexpr std::int64_t kMostMultiplications = 1 << 24;
  const std::int64_t count = product.result()->type.size() * product.operands[0]->type.shape.back();
  if (count <= kMostMultiplications) return;
  throw Error(ErrorKind::unsupported,
              format("on a GPU, one mma can have at most {} multiplications (256 x 256 x 256), and "
                     "this has {}: loop over smaller tiles",
                     kMostMultiplications, count),
              product.location);
}

}  // namespace

void legalise_products(Kernel& kernel, const Plan& plan) {
  ValueMap replacements;
  for (Op* op : all_ops(*kernel.body)) {
    if (op->code != OpCode::mma) continue;
    check_size(*op);
    Value* product =
        Legaliser(*op, plan).multiply(op->operands[0], op->operands[1], op->operands[2]);
    product->name = op->result()->name;
    replacements[op->result()] = product;
  }
  replace_uses(*kernel.body, replacements);
}

}  // namespace tilewire::cuda
