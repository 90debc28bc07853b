#include "passes/multicast.h"

namespace tilewire::passes {
namespace {

using namespace ir;

const Type kInt = Type::scalar(DType::int32);

class Expansion {
 public:
  Expansion(Op& access, const Kernel& kernel)
      : access_(access),
        multicast_(*multicast_of(access.operands[0])),
        members_(members_of(multicast_, kernel)) {}

  void run() {
    Cursor cursor = Cursor::before(access_);
    if (access_.code == OpCode::load) return sum_copies(cursor);
    Value* me = cursor.value(OpCode::my_pe, in_team({}), kInt);
    if (access_.has(kWrites)) write_other_copies(cursor, me);
    access_.operands[0] = view_on(me, access_.operands[0], cursor);
  }

 private:
  [[nodiscard]] Values in_team(Values operands) const {
    if (Value* team = team_of(multicast_)) operands.push_back(team);
    return operands;
  }

  /// `view`, taken of one member's copy.
  Value* view_on(Value* pe, const Value* view, Cursor& cursor) const {
    const Op& maker = *view->op;
    if (&maker == &multicast_) {
      return cursor.value(OpCode::peer, in_team({maker.operands[0], pe}), view->type);
    }
    ValueMap copies{{maker.operands[0], view_on(pe, maker.operands[0], cursor)}};
    return clone(maker, cursor, copies).result();
  }

  Op& access_on(Value* pe, Cursor& cursor) const {
    ValueMap copies{{access_.operands[0], view_on(pe, access_.operands[0], cursor)}};
    return clone(access_, cursor, copies);
  }

  /// A loop whose counter runs from 1 to the last member's number.
  Op& loop_from_one(Cursor& cursor) const {
    Value* one = cursor.constant(kInt, 1);
    Op& loop = cursor.add(OpCode::for_, {one, cursor.constant(kInt, members_), one});
    loop.add_region().add_argument(kInt);
    return loop;
  }

  /// Each PE starts with its neighbour, so that they do not all crowd one link.
  void write_other_copies(Cursor& cursor, Value* me) const {
    Region& body = loop_from_one(cursor).region();
    Cursor inside = Cursor::at_end(body, access_.location);
    Value* ahead = inside.value(OpCode::add, {me, body.argument(0)}, kInt);
    access_on(inside.value(OpCode::mod, {ahead, inside.constant(kInt, members_)}, kInt), inside);
    inside.add(OpCode::continue_);
  }

  void sum_copies(Cursor& cursor) {
    const Type tile = access_.result()->type;
    const bool is_half = is_float(tile.dtype) && byte_width(tile.dtype) == 2;
    const Type sum = is_half ? tile.with_dtype(DType::float32) : tile;
    const auto as = [](const Type& type, Value* value, Cursor& at) {
      return value->type == type ? value : at.value(OpCode::convert, {value}, type);
    };
    Value* first = as(sum, access_on(cursor.constant(kInt, 0), cursor).result(), cursor);
    Op& loop = loop_from_one(cursor);
    loop.operands.push_back(first);
    Value* so_far = loop.region().add_argument(sum);
    Cursor inside = Cursor::at_end(loop.region(), access_.location);
    Value* next = as(sum, access_on(loop.region().argument(0), inside).result(), inside);
    inside.add(OpCode::continue_, {inside.value(OpCode::add, {so_far, next}, sum)});
    Value* total = as(tile, loop.add_result(sum), cursor);
    replace_uses(*access_.parent, {{access_.result(), total}});
    access_.erase();
  }

  Op& access_;
  const Op& multicast_;
  int members_;
};

bool is_among(const Op& op, NativeMulticasts native) {
  if (op.code == OpCode::signal || op.code == OpCode::copy_array)
    return native != NativeMulticasts::none;
  const bool moves_tile = op.code == OpCode::load || op.code == OpCode::store;
  return native == NativeMulticasts::tiles && moves_tile && !op.attrs.flag(Attr::order);
}

}  // namespace

void expand_multicasts(Kernel& kernel, NativeMulticasts native) {
  for (Op* op : all_ops(*kernel.body)) {
    if (makes_view(*op) || op->operands.empty()) continue;
    const Op* view = multicast_of(op->operands[0]);
    if (view != nullptr && view->code == OpCode::multicast && !is_among(*op, native))
      Expansion(*op, kernel).run();
  }
}

}  // namespace tilewire::passes
