#include <algorithm>

#include "ir/builder/fail.h"
#include "ir/builder/operations.h"
#include "ir/products.h"

namespace tilewire::ir::build {
namespace {

/// The dtypes in which products of `input` can be summed. `matmul` takes the first.
std::vector<DType> accumulators(DType input) {
  std::vector<DType> dtypes = accumulators_of(input);
  if (dtypes.empty()) fail_type("Matrices of {} cannot be multiplied", name(input));
  return dtypes;
}

void require_matrix(const Operand& x, std::string_view role) {
  if (!x.type.is_tile() || x.rank() < 2 || x.rank() > 3) {
    fail_type("Expected a 2-D or 3-D tile as {}, but got {}", role, describe(x));
  }
}

Shape batch_of(const Shape& shape) { return {shape.begin(), shape.end() - 2}; }

Shape with_matrix(Shape batch, std::int64_t rows, std::int64_t columns) {
  batch.insert(batch.end(), {rows, columns});
  return batch;
}

Shape product_shape(const Operand& x, const Operand& y) {
  require_matrix(x, "x");
  require_matrix(y, "y");
  if (x.shape().back() != y.shape()[y.rank() - 2]) {
    fail_type("The inner sizes differ: x is {} and y is {}", describe(x.shape()),
              describe(y.shape()));
  }
  return with_matrix(broadcast_shapes(batch_of(x.shape()), batch_of(y.shape())),
                     x.shape()[x.rank() - 2], y.shape().back());
}

bool takes_scale(DType input, DType scale, std::int64_t block) {
  if (is_float8_factor(input)) return scale == DType::float8_e8m0fnu && block == 32;
  if (input != DType::float4_e2m1fn) return false;
  if (scale == DType::float8_e4m3fn) return block == 16;
  return (scale == DType::float8_e8m0fnu || scale == DType::float8_e5m3fnu) &&
         (block == 16 || block == 32);
}

/// Multiplies each run of `x` along `axis` by its scale. An element and a scale have at most six
/// significant bits between them, so bfloat16 holds the product exactly.
Operand apply_scale(Builder& builder, const Operand& x, const Operand& scale, int axis) {
  Shape expected = x.shape();
  if (scale.type.is_tile() && scale.rank() == x.rank()) expected[axis] = scale.shape()[axis];
  if (!scale.type.is_tile() || scale.shape() != expected) {
    fail_type("The scales of a tile of shape {} may differ from it only along K, but are {}",
              describe(x.shape()), describe(scale));
  }
  const std::int64_t block = x.shape()[axis] / expected[axis];
  if (!takes_scale(x.dtype(), scale.dtype(), block)) {
    fail_type("{} cannot have one scale of {} for {} elements", name(x.dtype()),
              name(scale.dtype()), block);
  }
  Shape runs = expected;
  runs.insert(runs.begin() + axis + 1, block);
  const Operand factors = expand_dims(builder, convert(builder, scale, DType::bfloat16), axis + 1);
  const Operand spread = with_shape(builder, stretch(builder, factors, runs, ""), x.shape());
  return binary(builder, OpCode::mul, convert(builder, x, DType::bfloat16), spread);
}

}  // namespace

Operand mma(Builder& builder, const Operand& x, const Operand& y, const Operand& acc,
            bool fast_accumulate) {
  const Shape shape = product_shape(x, y);
  if (!acc.type.is_tile() || acc.shape() != shape) {
    fail_type("The product of {} and {} has shape {}, but acc is {}", describe(x.shape()),
              describe(y.shape()), describe(shape), describe(acc));
  }
  if (!factors_agree(x.dtype(), y.dtype())) {
    fail_type("x is {} and y is {}; convert one of them with astype()", name(x.dtype()),
              name(y.dtype()));
  }
  const std::vector<DType> allowed = accumulators(x.dtype());
  if (std::ranges::count(allowed, acc.dtype()) == 0) {
    fail_type("Products of {} are summed in {}, but acc is {}", name(x.dtype()),
              join(allowed, " or ", [](DType dtype) { return name(dtype); }), name(acc.dtype()));
  }
  if (fast_accumulate && !is_float8_factor(x.dtype())) {
    fail_type("use_fast_acc is for 8-bit floats, but the operands are {}", name(x.dtype()));
  }
  const std::int64_t inner = x.shape().back();
  const Shape batch = batch_of(shape);
  return builder.emit(OpCode::mma,
                      {stretch(builder, x, with_matrix(batch, shape[batch.size()], inner), "x"),
                       stretch(builder, y, with_matrix(batch, inner, shape.back()), "y"), acc},
                      acc.type, {{Attr::fast_accumulate, fast_accumulate}});
}

Operand matmul(Builder& builder, const Operand& x, const Operand& y) {
  const DType dtype = promote(x, y);
  Operand left = convert(builder, x, dtype);
  Operand right = convert(builder, y, dtype);
  if (x.rank() == 1) left = expand_dims(builder, left, 0);
  if (y.rank() == 1) right = expand_dims(builder, right, 1);
  Shape shape = product_shape(left, right);
  const Operand zeros = builder.splat(Operand::strict(accumulators(dtype)[0], Integer{0}), shape);
  const Operand product = convert(builder, mma(builder, left, right, zeros), dtype);
  if (x.rank() == 1) shape.erase(shape.end() - 2);
  if (y.rank() == 1) shape.pop_back();
  return with_shape(builder, product, shape);
}

Operand mma_scaled(Builder& builder, const Operand& x, const Operand& x_scale, const Operand& y,
                   const Operand& y_scale, const Operand& acc) {
  product_shape(x, y);
  if (x.dtype() != y.dtype() || x_scale.dtype() != y_scale.dtype()) {
    fail_type(
        "x and y must have one dtype, and so must their scales, but got {} by {} and {} by {}",
        name(x.dtype()), name(x_scale.dtype()), name(y.dtype()), name(y_scale.dtype()));
  }
  if (acc.dtype() != DType::float32) fail_type("acc must be float32, not {}", name(acc.dtype()));
  const Operand left = apply_scale(builder, x, x_scale, x.rank() - 1);
  const Operand right = apply_scale(builder, y, y_scale, y.rank() - 2);
  if (x_scale.shape().back() != y_scale.shape()[y.rank() - 2]) {
    fail_type("x and y must have as many scales along K, but theirs are {} and {}",
              describe(x_scale.shape()), describe(y_scale.shape()));
  }
  return mma(builder, left, right, acc);
}

}  // namespace tilewire::ir::build
