#include "cuda/emit/emitter.h"
#include "cuda/shared_layouts.h"

// Rings, and the turns that warpgroups take.
namespace tilewire::cuda {
namespace {

using namespace ir;

/// Whether every thread of the producer helps to fill the ring, with `cp.async`.
bool all_fill(const Op& op) { return op.operands[0]->op->attrs.get(Attr::arrivals) > 1; }

void name_buffers(Emitter& out, const Op& op, const std::string& call) {
  const std::string stage = out.fresh("stage");
  out.code.line("const u32 {} = {}.{};", stage, out.at(op.operands[0]), call);
  const std::vector<int> offsets = stage_offsets(op);
  for (std::size_t i = 0; i < op.results.size(); ++i)
    out.define(op.result(i), format("{} + {}", stage, offsets[i]));
}

}  // namespace

bool emit_pipeline(Emitter& out, const Op& op) {
  Code& code = out.code;
  const auto ring = [&] { return out.at(op.operands[0]); };
  switch (op.code) {
    case OpCode::ring_reserve:
      name_buffers(out, op, all_fill(op) ? "reserve(true)" : "reserve(thread == 0)");
      if (op.attrs.flag(Attr::expected_bytes)) {
        code.line("if (thread == 0) mbarrier_arrive_expecting({}.filling(), {});", ring(),
                  op.attrs.get(Attr::expected_bytes));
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
    case OpCode::take_turn:
    case OpCode::pass_turn:
      out.include("turns.cuh");
      code.line("{}(thread);", info(op.code).name);
      break;
    case OpCode::fence_async:
      code.line("fence_async_{}();", op.attrs.flag(Attr::global) ? "global" : "shared");
      break;
    default: return false;
  }
  out.include("pipeline_ptx.cuh");
  return true;
}

}  // namespace tilewire::cuda
