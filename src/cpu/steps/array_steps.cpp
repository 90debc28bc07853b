#include <algorithm>

#include "cpu/block.h"
#include "cpu/steps/steps.h"
#include "support/format.h"

namespace tilewire::cpu {
namespace {

using ir::OpCode;

Step grid_step(bool size, std::int64_t axis) {
  return [=](Block& block, const Slot* slots) {
    block.get<std::int32_t>(slots[0]) = size ? block.launch->grid[axis] : block.id[axis];
    return Outcome::next;
  };
}

Step axis_step(std::int64_t ArrayView::Axis::*member, std::int64_t axis, int index_width) {
  return [=](Block& block, const Slot* slots) {
    block.set_integer(slots[0], index_width, block.get<ArrayView>(slots[1]).axes()[axis].*member);
    return Outcome::next;
  };
}

/// Bounds outside the array are pulled in, so that the view is too.
Step slice_step(const ir::Type& type, std::int64_t axis) {
  return [axis, bytes = ArrayView::bytes(type.rank), width = byte_width(type.dtype),
          index_width = byte_width(type.index_dtype)](Block& block, const Slot* slots) {
    std::memcpy(block.at(slots[0]), block.at(slots[1]), bytes);
    auto& view = block.get<ArrayView>(slots[0]);
    auto& [extent, stride] = view.axes()[axis];
    const auto start = std::clamp<std::int64_t>(block.integer(slots[2], index_width), 0, extent);
    extent = std::clamp(block.integer(slots[3], index_width), start, extent) - start;
    view.data += start * stride * width;
    return Outcome::next;
  };
}

Outcome make_raw_memory(Block& block, const Slot* slots) {
  auto& view = block.get<ArrayView>(slots[0]);
  view = block.get<ArrayView>(slots[1]);
  view.axes()[0] = {ArrayView::kUnbounded, 1};
  return Outcome::next;
}

Step strided_view_step(const ir::Type& type) {
  return [rank = type.rank, width = byte_width(type.index_dtype)](Block& block, const Slot* slots) {
    auto& view = block.get<ArrayView>(slots[0]);
    view = block.get<ArrayView>(slots[1]);
    for (int axis = 0; axis < rank; ++axis) {
      view.axes()[axis] = {std::max<std::int64_t>(block.integer(slots[2 + axis], width), 0),
                           block.integer(slots[2 + rank + axis], width)};
    }
    return Outcome::next;
  };
}

Outcome read_misalignment(Block& block, const Slot* slots) {
  const auto address = reinterpret_cast<std::uintptr_t>(block.get<ArrayView>(slots[1]).data);
  block.get<std::int32_t>(slots[0]) = static_cast<std::int32_t>(address % 16);
  return Outcome::next;
}

Outcome read_list_length(Block& block, const Slot* slots) {
  block.get<std::int32_t>(slots[0]) = block.get<ListView>(slots[1]).length;
  return Outcome::next;
}

Outcome read_list_item(Block& block, const Slot* slots) {
  const auto& list = block.get<ListView>(slots[1]);
  const std::int32_t index = block.get<std::int32_t>(slots[2]);
  if (index < 0 || index >= list.length) {
    throw Error(ErrorKind::runtime, format("index {} is outside the list '{}', of length {}", index,
                                           block.name_of(list.parameter), list.length));
  }
  block.get<ArrayView>(slots[0]).assign(list.items[index], list.parameter, block.launch->pe);
  return Outcome::next;
}

}  // namespace

Step array_step(const ir::Op& op) {
  const std::int64_t axis = op.attrs.get(ir::Attr::axis);
  const ir::Type& result = op.result()->type;
  switch (op.code) {
    case OpCode::block_id: return grid_step(false, axis);
    case OpCode::grid_size: return grid_step(true, axis);
    case OpCode::extent: return axis_step(&ArrayView::Axis::extent, axis, byte_width(result.dtype));
    case OpCode::stride: return axis_step(&ArrayView::Axis::stride, axis, byte_width(result.dtype));
    case OpCode::slice: return slice_step(result, axis);
    case OpCode::raw_memory: return make_raw_memory;
    case OpCode::strided_view: return strided_view_step(result);
    case OpCode::misalignment: return read_misalignment;
    case OpCode::multimem:
      throw Error(ErrorKind::unsupported, "only a GPU can store to a multicast address",
                  op.location);
    case OpCode::list_length: return read_list_length;
    case OpCode::list_item: return read_list_item;
    default:
      throw Error(ErrorKind::internal, format("the CPU cannot run {}", ir::info(op.code).name),
                  op.location);
  }
}

}  // namespace tilewire::cpu
