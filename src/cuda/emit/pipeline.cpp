#include "cuda/analysis/shared_layouts.h"
#include "cuda/emit/emitter.h"

// Channels, and the warpgroups' ping-pong.
namespace tilewire::cuda {
namespace {

using namespace ir;

ThreadWrites thread_writes(const Op& op) {
  return op.operands[0]->op->attrs.get<ThreadWrites>(Attr::thread_writes);
}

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
  const auto channel = [&] { return out.at(op.operands[0]); };
  switch (op.code) {
    case OpCode::producer_acquire:
      name_buffers(out, op,
                   format("producer_acquire({})",
                          thread_writes(op) == ThreadWrites::none ? "thread == 0" : "true"));
      if (op.attrs.flag(Attr::expected_bytes)) {
        code.line("if (thread == 0) mbarrier_arrive_expecting({}.filling(), {});", channel(),
                  op.attrs.get(Attr::expected_bytes));
      }
      break;
    case OpCode::producer_commit:
      if (thread_writes(op) == ThreadWrites::cp_async)
        code.line("arrive_after_copies({}.filling());", channel());
      if (thread_writes(op) == ThreadWrites::st_shared)
        code.line("mbarrier_arrive({}.filling());", channel());
      code.line("{}.advance();", channel());
      break;
    case OpCode::consumer_wait: name_buffers(out, op, "consumer_wait()"); break;
    case OpCode::consumer_release: code.line("{}.consumer_release();", channel()); break;
    case OpCode::send:
      code.line("{}.send(thread == 0{});", channel(),
                op.operands.size() > 1 ? ", " + out.at(op.operands[1]) : "");
      break;
    case OpCode::receive:
      if (op.results.empty()) {
        code.line("{}.receive<{}>();", channel(), out.role_threads() > 1);
      } else {
        out.define(op.result(), format("{}.receive<{}, {}>()", channel(), out.role_threads() > 1,
                                       type_name(op.result()->type)));
      }
      break;
    case OpCode::ping_pong_wait:
    case OpCode::ping_pong_arrive:
      out.include("pipeline/ping_pong.cuh");
      code.line("{}(thread);", info(op.code).name);
      break;
    case OpCode::fence_async:
      code.line("fence_async_{}();", op.attrs.flag(Attr::global) ? "global" : "shared");
      break;
    default: return false;
  }
  out.include("ptx/pipeline.cuh");
  return true;
}

}  // namespace tilewire::cuda
