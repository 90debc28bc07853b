#include "passes/simplify.h"

#include "ir/verify.h"
#include "passes/common_values.h"
#include "passes/copies.h"
#include "passes/dead_code.h"
#include "passes/flow.h"
#include "passes/transfers.h"

namespace tilewire::passes {
namespace {

using namespace ir;

void fuse_products(Region& body) {
  const Uses uses = find_uses(body);
  for (Op* sum : all_ops(body)) {
    if (sum->code != OpCode::add && sum->code != OpCode::sub) continue;
    if (!is_float(sum->result()->type.dtype)) continue;
    for (const std::size_t side : {0, 1}) {
      const Op* product = sum->operands[side]->op;
      if (product == nullptr || product->code != OpCode::mul || product->attrs != sum->attrs ||
          product->parent != sum->parent || uses.at(product->result()).size() != 1) {
        continue;
      }
      Values operands{product->operands[0], product->operands[1], sum->operands[1 - side]};
      if (sum->code == OpCode::sub) {
        Value*& negated = operands[side == 0 ? 2 : 0];
        negated = Cursor::before(*sum).value(OpCode::neg, {negated}, negated->type);
      }
      sum->code = OpCode::fma;
      sum->operands = operands;
      break;
    }
  }
}

}  // namespace

void simplify(Kernel& kernel, NativeOps native) {
  verify(kernel);
  remove_dead_code(*kernel.body);
  if (Op* transfers = join_transfers(kernel); transfers != nullptr && !native.copies)
    give_to_first_block(*transfers);
  hoist_speculative(*kernel.body);
  for (Op* op : all_ops(*kernel.body)) {
    if (op->code == OpCode::copy_array && !native.copies) expand_array_copy(*op);
  }
  for (Op* op : all_ops(*kernel.body)) {
    if (op->code != OpCode::copy) continue;
    if (!native.copies || multicast_of(op->operands[0]) != nullptr ||
        multicast_of(source_of(*op)) != nullptr) {
      expand_copy(*op);
    }
  }
  expand_multicasts(kernel, native.multicasts);
  fuse_products(*kernel.body);
  merge_common_values(*kernel.body);
  remove_dead_code(*kernel.body);
}

}  // namespace tilewire::passes
