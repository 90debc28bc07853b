#include <algorithm>

#include "cuda/element_bits.h"
#include "cuda/emit/emitter.h"
#include "cuda/shared_layouts.h"

// Rings, and the TMA copies into and out of shared memory.
namespace tilewire::cuda {
namespace {

using namespace ir;

/// Whether every thread of the producer helps to fill the ring, with `cp.async`.
bool all_fill(const Op& op) { return op.operands[0]->op->attrs.get(Attr::threads) > 1; }

void name_buffers(Emitter& out, const Op& op, const std::string& call) {
  const std::string stage = out.fresh("stage");
  out.code.line("const u32 {} = {}.{};", stage, out.at(op.operands[0]), call);
  const std::vector<int> offsets = stage_offsets(op);
  for (std::size_t i = 0; i < op.results.size(); ++i)
    out.define(op.result(i), format("{} + {}", stage, offsets[i]));
}

void copy_boxes(Emitter& out, const Op& op) {
  const Value* array = op.operands[0];
  const Value* buffer = op.operands[1 + array->type.rank];
  const auto inner = op.attrs.get<std::size_t>(Attr::axis);
  const bool stores = op.code == OpCode::tma_store;
  const Boxes boxes(buffer->type, inner);

  Interface::Map map{*out.origins.of(array).parameters.begin(), {inner}, boxes.box, stores};
  for (std::size_t axis = boxes.box.size(); axis-- > 0;) {
    if (axis != inner) map.axes.push_back(axis);
  }
  auto& maps = out.interface.maps;
  const auto number = std::ranges::find(maps, map) - maps.begin();
  if (number == std::ssize(maps)) maps.push_back(map);

  const int bytes = stores ? buffer->op->attrs.get<int>(Attr::bytes) : tile_bytes(buffer->type);
  const int count = bytes / boxes.box_bytes;
  out.code.open("if (thread == 0)");
  if (op.attrs.flag(Attr::order)) out.code.line("fence_async_global();");
  for (int box = 0; box < count; ++box) {
    const std::uint32_t first = evaluate(boxes.starts, op.attrs.get<int>(Attr::part) * count + box);
    const std::string at = join(map.axes, ", ", [&](std::size_t axis) {
      const std::uint32_t offset = evaluate(coordinate_map(buffer->type.shape, axis), first);
      const std::string origin = out.at(op.operands[1 + axis]);
      return offset == 0 ? origin : format("op::add({}, {})", origin, offset);
    });
    const std::string address = format("{} + {}", out.at(buffer), box * boxes.box_bytes);
    if (stores) {
      // A store to a negative coordinate is a fault, not clipped.
      const std::string signs =
          join(map.axes, " | ", [&](std::size_t axis) { return out.at(op.operands[1 + axis]); });
      out.code.line("if (({}) >= 0) tma_store(&map{}, {{{}}}, {});", signs, number, at, address);
    } else {
      out.code.line("tma_load({}, &map{}, {{{}}}, {}.filling());", address, number, at,
                    out.at(op.operands.back()));
    }
  }
  if (stores) out.code.line("commit_stores();");
  out.code.close();
}

}  // namespace

bool emit_pipeline(Emitter& out, const Op& op) {
  Code& code = out.code;
  const auto ring = [&] { return out.at(op.operands[0]); };
  switch (op.code) {
    case OpCode::ring_reserve:
      name_buffers(out, op, all_fill(op) ? "reserve(true)" : "reserve(thread == 0)");
      if (op.attrs.flag(Attr::bytes)) {
        code.line("if (thread == 0) mbarrier_arrive_expecting({}.filling(), {});", ring(),
                  op.attrs.get(Attr::bytes));
      }
      break;
    case OpCode::ring_publish:
      if (all_fill(op)) code.line("arrive_after_copies({}.filling());", ring());
      code.line("{}.advance();", ring());
      break;
    case OpCode::ring_acquire: name_buffers(out, op, "acquire()"); break;
    case OpCode::ring_release: code.line("{}.release();", ring()); break;
    case OpCode::send:
      code.line("{}.send(thread == 0{});", ring(),
                op.operands.size() > 1 ? ", " + out.at(op.operands[1]) : "");
      break;
    case OpCode::receive:
      if (op.results.empty()) {
        code.line("{}.receive<{}>();", ring(), out.role_threads() > 1);
      } else {
        out.define(op.result(), format("{}.receive<{}, {}>()", ring(), out.role_threads() > 1,
                                       type_name(op.result()->type)));
      }
      break;
    case OpCode::tma_load:
    case OpCode::tma_store: copy_boxes(out, op); break;
    case OpCode::store_wait:
      code.line("if (thread == 0) {}();",
                op.attrs.flag(Attr::source_only)
                    ? format("await_store_sources<{}>", op.attrs.get(Attr::pending))
                    : "await_stores");
      break;
    case OpCode::fence_async:
      code.line("fence_async_{}();", op.attrs.flag(Attr::scope) ? "global" : "shared");
      break;
    default: return false;
  }
  out.include("pipeline_ptx.cuh");
  return true;
}

}  // namespace tilewire::cuda
